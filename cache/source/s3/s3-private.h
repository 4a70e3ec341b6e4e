/* The inside of a bucket source, shared by the files of this folder. */
#pragma once

#include "cache/source/s3/client/client.h"
#include "cache/source/s3/s3.h"
#include "cache/source/source-ops.h"

typedef struct StokerPermits StokerPermits;

typedef struct {
  StokerSource source;
  const StokerS3Access *access;
  char *name;
  char *prefix; /* "", or with a slash at its end */
  uid_t uid;
  gid_t gid;
  gint64 started_at; /* in seconds since 1970; the time of every directory */
  StokerPermits *permits;

  pthread_mutex_t client_lock; /* guards is_making_client */
  pthread_cond_t client_made;
  gboolean is_making_client;
  StokerS3Client *_Atomic client;

  atomic_bool is_unordered; /* a listing has come in another order than that of its keys */

  pthread_mutex_t lock; /* innermost; guards the rest */
  GHashTable *skipped;  /* hashes of keys */
} StokerBucket;

static inline StokerBucket *
stoker_bucket (StokerSource *source)
{
  return (StokerBucket *)source;
}

/* requests.c */

enum { STOKER_LONGEST_KEY = 1024 };

StokerS3Client *stoker_bucket_new_client (StokerBucket *bucket, GError **error);
/* NULL, with the cause noted, if there are still no credentials at the call's deadline. */
StokerS3Client *stoker_bucket_client (StokerBucket *bucket, const StokerCall *call);
/* Returns a request's @result. Notes its @error, which it frees, unless that is a plain answer. */
gssize stoker_bucket_conclude (StokerBucket *bucket, gssize result, GError *error);
/* The key of a file; NULL if @path cannot be one. */
char *stoker_bucket_key (const StokerBucket *bucket, const char *path);

/* attrs.c */

/* With no @object, those of a directory. */
StokerAttr stoker_bucket_attr (const StokerBucket *bucket, const char *path, const StokerS3Object *object);
/* FALSE if the ETag is of no usual form, and so is not held in @attr. */
gboolean stoker_bucket_etag (const StokerAttr *attr, char etag[STOKER_S3_ETAG_SIZE]);

/* objects.c */

int stoker_bucket_head (StokerBucket *bucket, const StokerCall *call, const char *path,
                        StokerS3Object *object);

/* permits.c */

/* In whose name a GET or a HEAD began, and when. */
typedef struct {
  guint64 holder;
  gint64 at;
} StokerAsking;

StokerPermits *stoker_permits_new (void);
StokerAsking stoker_permits_begin (const StokerS3Client *client);
/* Takes that request's @result, and the version that it found if it succeeded. */
void stoker_permits_note (StokerBucket *bucket, StokerAsking asking, const char *path, const StokerAttr *attr,
                          gssize result);

/* The operations of source-ops.h, in tree.c, objects.c and permits.c. */

int stoker_bucket_stat (StokerSource *source, const StokerCall *call, const char *path, StokerAsk ask,
                        StokerEntry *entry);
int stoker_bucket_list (StokerSource *source, const StokerCall *call, const char *path, gboolean asks_server,
                        StokerListing **listing);
int stoker_bucket_list_run (StokerSource *source, const StokerCall *call, const StokerSiblings *run,
                            GHashTable *listings);

int stoker_bucket_open (StokerSource *source, const StokerCall *call, const char *path, StokerAttr *attr,
                        void **handle);
gssize stoker_bucket_read (StokerSourceFile *file, const StokerCall *call, guint8 *buffer, gsize size,
                           gsize room, guint64 offset);
int stoker_bucket_validate (StokerSourceFile *file, const StokerCall *call, gboolean asks_server,
                            StokerAttr *attr);
int stoker_bucket_permit (StokerSource *source, const StokerCall *call, const char *path);
void stoker_bucket_permit_ahead (StokerSource *source, const char *path);
GBytes *stoker_bucket_save_permits (StokerSource *source);
void stoker_bucket_restore_permits (StokerSource *source, GBytes *note);
