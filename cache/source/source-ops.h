/* What a kind of source implements. Only source.c and those kinds include this.
 *
 * Each operation has the contract of its namesake in source.h, and makes its own retries. */
#pragma once

#include "cache/source/bucket.h"
#include "lib/base/base.h"

/* Any of these may be NULL. Locks and changes are made on descriptors, by posix/change.h. */
typedef struct {
  int (*readlink) (StokerSource *, const StokerCall *, const char *path, char **target);
  int (*may_read) (StokerSource *, const StokerCall *, const char *path, StokerContentId);
  int (*read_acl) (StokerSource *, const StokerCall *, const char *path, const StokerAttr *, GBytes **acl);
  int (*access) (StokerSource *, const StokerCall *, const char *path, int mode);
  gboolean (*is_public) (StokerSource *, const char *path);
  gboolean (*keeps_name) (StokerSource *, const char *path);
  gboolean (*lacks_ctime) (StokerSource *);
  int (*statfs) (StokerSource *, const StokerCall *, struct statvfs *);
  char *(*probed_mount) (StokerSource *);
  void (*skip_probe) (StokerSource *, const char *mount);
} StokerPosixOps;

typedef struct {
  int (*list_run) (StokerSource *, const StokerCall *, const StokerSiblings *, GHashTable *listings);
  int (*permit) (StokerSource *, const StokerCall *, const char *path);
  void (*permit_ahead) (StokerSource *, const char *path);
  GBytes *(*save_permits) (StokerSource *);
  void (*restore_permits) (StokerSource *, GBytes *note);
  StokerRequestCounts (*request_counts) (StokerSource *);
} StokerBucketOps;

typedef struct {
  int (*stat) (StokerSource *, const StokerCall *, const char *path, StokerAsk, StokerEntry *);
  int (*list) (StokerSource *, const StokerCall *, const char *path, gboolean asks_server, StokerListing **);
  int (*open) (StokerSource *, const StokerCall *, const char *path, StokerAttr *, void **handle);
  gssize (*read) (StokerSourceFile *, const StokerCall *, guint8 *, gsize size, gsize room, guint64 offset);
  /* NULL if each read validates, and gives -ESTALE for another version than the open's. */
  int (*validate) (StokerSourceFile *, const StokerCall *, gboolean asks_server, StokerAttr *);
  GDestroyNotify close;          /* of a handle */
  const StokerPosixOps *posix;   /* may be NULL */
  const StokerBucketOps *bucket; /* may be NULL */
  gsize best_read_size;
} StokerSourceOps;

/* The first member of each kind's own struct. */
struct StokerSource {
  const StokerSourceOps *ops;
  StokerPlaces places;
  guint64 fingerprint;
  const StokerFreshness *freshness; /* may be NULL */
  gint64 timeout;
  StokerRecall recall;
  void *recall_data;
  atomic_uint epoch;
  atomic_bool keeps_attributes;

  pthread_mutex_t lock; /* innermost; guards last_error */
  char *last_error;
};

struct StokerSourceFile {
  StokerSource *source;
  void *handle;
  StokerSourceFile *owner; /* of @handle, if that is not this one */
  StokerOpenVersion version;
  char path[]; /* by which it was opened, or "" */
};

/* Takes the strings of @places. */
void stoker_source_init (StokerSource *source, const StokerSourceOps *ops, const StokerPlaces *places,
                         guint64 fingerprint);
/* Takes @handle. The version is left zeroed. */
StokerSourceFile *stoker_source_file_new (StokerSource *source, const char *path, void *handle);

StokerRecalled stoker_source_recall (StokerSource *source, const char *path);
/* For stoker_source_last_error(). */
void stoker_source_note_error (StokerSource *source, const char *message);

/* The caller fills in the first three. */
typedef struct {
  StokerSource *source;
  const StokerCall *call;
  const char *path; /* NULL if the caller notes its errors itself */
  gint64 pause, give_up_at;
} StokerRetry;

/* Is @result an answer such as -ENOENT, which asking again would not change? */
gboolean stoker_source_is_plain_answer (int result);
/* A call has failed with @result, which is no plain answer. Returns TRUE, after a pause, if it should be made
 * again. Sets @result to the error to give otherwise. */
gboolean stoker_source_should_retry (StokerRetry *retry, gssize *result);
