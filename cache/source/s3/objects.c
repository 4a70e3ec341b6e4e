/* Reads of objects. */
#include "cache/source/s3/s3-private.h"

int
stoker_bucket_head (StokerBucket *bucket, const StokerCall *call, const char *path, StokerS3Object *object)
{
  g_autofree char *key = stoker_bucket_key (bucket, path);
  StokerS3Client *client = stoker_bucket_client (bucket, call);
  if (!key || !*path || !client)
    return client ? -ENOENT : -EIO;
  GError *error = NULL;
  StokerAsking asking = stoker_permits_begin (client);
  int result = stoker_s3_head (client, call, key, object, &error);
  StokerAttr found = stoker_bucket_attr (bucket, path, result < 0 ? NULL : object);
  stoker_permits_note (bucket, asking, path, &found, result);
  return (int)stoker_bucket_conclude (bucket, result, error);
}

typedef struct {
  char etag[STOKER_S3_ETAG_SIZE];
  atomic_bool is_stale; /* a read has found the object replaced or gone */
} Handle;

/* Each read asks for this very version, so the one that was seen last needs no request here. */
int
stoker_bucket_open (StokerSource *source, const StokerCall *call, const char *path, StokerAttr *attr,
                    void **handle)
{
  StokerBucket *bucket = stoker_bucket (source);
  StokerS3Object object = { 0 };
  *attr = stoker_source_recall (source, path).attr;
  if (stoker_freshness_is_strict (source->freshness, path) || !S_ISREG (attr->mode)
      || !stoker_bucket_etag (attr, object.etag)) {
    int result = stoker_bucket_head (bucket, call, path, &object);
    if (result < 0)
      return result;
    *attr = stoker_bucket_attr (bucket, path, &object);
  }
  Handle *opened = *handle = g_new0 (Handle, 1);
  memcpy (opened->etag, object.etag, sizeof object.etag);
  return 0;
}

gssize
stoker_bucket_read (StokerSourceFile *file, const StokerCall *call, guint8 *buffer, gsize size, gsize room,
                    guint64 offset)
{
  StokerBucket *bucket = stoker_bucket (file->source);
  Handle *opened = file->handle;
  const StokerAttr *version = &file->version.attr;
  size = MIN (size, version->size - MIN (offset, version->size));
  StokerS3Client *client = size ? stoker_bucket_client (bucket, call) : NULL;
  if (!client)
    return size ? -EIO : 0;

  g_autofree char *key = stoker_bucket_key (bucket, file->path);
  StokerS3Object object = { 0 };
  GError *error = NULL;
  StokerAsking asking = stoker_permits_begin (client);
  gssize got = stoker_s3_get (client, call, key, *opened->etag ? opened->etag : NULL, offset, buffer, size,
                              &object, &error);
  StokerAttr found = stoker_bucket_attr (bucket, file->path, &object);
  stoker_permits_note (bucket, asking, file->path, &found, got);
  if (got == -ENOENT || got == -ESTALE || (got >= 0 && !stoker_attr_same_version (&found, version))) {
    opened->is_stale = TRUE;
    got = -ESTALE;
  }
  return stoker_bucket_conclude (bucket, got, error);
}

int
stoker_bucket_validate (StokerSourceFile *file, const StokerCall *call, gboolean asks_server,
                        StokerAttr *attr)
{
  *attr = file->version.attr;
  return ((Handle *)file->handle)->is_stale ? -ESTALE : 0;
}
