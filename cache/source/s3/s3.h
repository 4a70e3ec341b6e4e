/* A source that is an S3 bucket, or the keys under a prefix in one. It is only read.
 *
 * - Keys make a tree as in Mountpoint for S3: a directory is there while a key starts with its name and a
 *   slash, and hides an object of its name. What is no valid path is skipped, and counted.
 * - An object's version is its ETag. Another ETag is another inode, so no open file ever sees two.
 * - Names cost LIST requests and bytes GET requests. A HEAD stands in for a GET that the cache has spared.
 * - Each identity has a fingerprint, and so a cache, of its own. Permits, not caches, keep credentials apart.
 *
 * Any thread. */
#pragma once

#include "cache/source/source.h"

/* Any of the strings may be NULL. */
typedef struct {
  char *endpoint_url, *profile;
  gboolean is_unsigned;
} StokerS3Access;

/* Lists @url once, to see that it can be read, and keeps no connection. @mountpoint is absolute. Sets a
 * variable of the environment, so call it while the process has one thread. */
StokerSource *stoker_s3_source_new (const char *url, const char *mountpoint, const StokerS3Access *access,
                                    GError **error);
/* The same source again in another process. Takes the strings of @places, borrows @access, and makes no call
 * that could block. */
StokerSource *stoker_s3_source_adopt (const StokerPlaces *places, guint64 fingerprint,
                                      const StokerS3Access *access);

/* Is the server out of reach, or failing in a way that may pass? FALSE as soon as it gives any answer. */
gboolean stoker_s3_is_away (const char *url, const StokerS3Access *access);
