/* A client of one S3 bucket, which finds its endpoint and credentials where AWS's tools do.
 *
 * - Any thread may call. A call blocks, and does its own I/O on a kept connection. An idle client has no
 *   thread, and sends nothing.
 * - Faults that may pass are retried until the call's deadline, and then become -EIO. Past its deadline a
 *   call goes on only while bytes keep coming. A deadline of 0 marks work that nobody waits for: it has a
 *   quarter of a minute, and stands back when the server asks for fewer requests.
 * - A call fails with a negative errno and one line in @error, which may be NULL. The line names the cause,
 *   and holds no secret.
 * - Secrets stay in this folder. They go only to the endpoint: a redirect can change the region, never the
 *   provider. */
#pragma once

#include "cache/source/source.h"

typedef struct StokerS3Client StokerS3Client;

typedef struct {
  const char *bucket;
  const char *endpoint_url; /* NULL: from the environment or the profile, or else AWS */
  const char *profile;      /* NULL: $AWS_PROFILE or "default" */
  gboolean is_unsigned;
  /* Hears, on the caller's thread, why a call is stuck while it is still being retried. May be NULL. */
  void (*note_trouble) (const char *line, void *data);
  void *data;
} StokerS3Options;

/* Lets the relative paths in AWS's settings go on starting from the present directory, here and in the
 * processes that this one starts, after they have left it. Call it while the process has one thread. */
void stoker_s3_keep_directory (void);

/* Loads libcurl, reads the settings and gets credentials, but sends nothing to the bucket. A client keeps
 * connections, so only one side of a fork() may use it. */
StokerS3Client *stoker_s3_client_new (const StokerS3Options *options, GError **error);
void stoker_s3_client_free (StokerS3Client *client);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerS3Client, stoker_s3_client_free)

/* These three last as long as the client, never change, and are no secret. */

/* The endpoint that was configured, or "" for AWS itself, whatever the region. */
const char *stoker_s3_client_endpoint (const StokerS3Client *client);
/* Whose rights the requests have: "anonymous", or a digest of the role or of a lasting key's ID. Temporary
 * keys of no known role go by where they were found, so that the next ones have the same. */
const char *stoker_s3_client_identity (const StokerS3Client *client);
/* Where the credentials were found, in a few words, such as "the environment". */
const char *stoker_s3_client_origin (const StokerS3Client *client);

/* A hash of whose keys sign at present, which is stricter than the identity: of the role, or else of the very
 * keys. It stays when keys that expire are renewed. */
guint64 stoker_s3_client_holder (const StokerS3Client *client);

/* Every attempt is counted, since each is billed. */
typedef struct {
  guint64 lists, gets, heads;
  guint64 retries, slow_downs;
  guint depth; /* how many requests may be under way, if the server has asked for fewer; otherwise 0 */
} StokerS3Counts;

StokerS3Counts stoker_s3_client_counts (StokerS3Client *client);

/* Objects */

enum { STOKER_S3_ETAG_SIZE = 128 };

typedef struct {
  guint64 size;
  gint64 mtime;                   /* whole seconds since 1970, because headers have no finer ones */
  char etag[STOKER_S3_ETAG_SIZE]; /* without its quotes; "" if the server gave none */
} StokerS3Object;

/* -ENOENT if there is no such key, and -EACCES if the credentials are refused or may not read it. */
int stoker_s3_head (StokerS3Client *client, const StokerCall *call, const char *key, StokerS3Object *object,
                    GError **error);
/* Reads @size bytes, at least one, from @offset into @buffer. Returns how many, which is fewer only where the
 * object ends. All are of one version: that of @etag, or else the result is -ESTALE. @etag may be NULL for
 * any.
 * @object, which may be NULL, gets that version, unless the result is 0. An archived object gives -ENODATA.
 */
gssize stoker_s3_get (StokerS3Client *client, const StokerCall *call, const char *key, const char *etag,
                      guint64 offset, guint8 *buffer, gsize size, StokerS3Object *object, GError **error);

/* Listings */

/* ListObjectsV2. Any member may be NULL or 0. */
typedef struct {
  const char *prefix, *delimiter, *start_after, *token;
  guint max_keys;
} StokerS3Query;

typedef struct {
  char *key; /* whole, and decoded; it need not be UTF-8 */
  StokerS3Object object;
} StokerS3Item;

typedef struct {
  GArray *items;       /* of StokerS3Item, in the server's order */
  GPtrArray *prefixes; /* the common ones, whole and with their delimiter */
  guint with_nul;      /* keys and prefixes that were left out because they hold a NUL */
  char *token;         /* for the next page; NULL on the last */
} StokerS3Page;

int stoker_s3_list (StokerS3Client *client, const StokerCall *call, const StokerS3Query *query,
                    StokerS3Page **page, GError **error);
void stoker_s3_page_free (StokerS3Page *page);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerS3Page, stoker_s3_page_free)
