/* What kind of file this is, and what follows from that. No I/O. */
#pragma once

#include <glib.h>

typedef enum {
  STOKER_CLASS_UNKNOWN,
  STOKER_CLASS_DATASET,
  STOKER_CLASS_MODEL,
  STOKER_CLASS_TENSOR,
  STOKER_CLASS_CONFIG,
  STOKER_CLASS_LOG,
  STOKER_CLASS_ENVIRONMENT,
  STOKER_CLASS_COUNT
} StokerClass;

typedef struct {
  const char *name;
  guint32 whole_below;   /* a miss in a file up to this size fetches all of it */
  gboolean on_disk;      /* worth a place in the disk tier */
  gboolean favoured;     /* outlasts other data of the same age */
  gboolean compressible; /* worth a probe */
} StokerClassTraits;

const StokerClassTraits *stoker_class_traits (StokerClass klass);
gboolean stoker_class_parse (const char *name, StokerClass *klass);

/* A user's rule. A glob without a slash is matched against the name, any other against the whole path. */
typedef struct {
  char *glob;
  StokerClass klass;
} StokerClassRule;

typedef struct {
  const char *path;
  guint64 size;
  guint32 siblings; /* names in its directory; 0 if unknown */
  gboolean in_bigfile_block, in_environment;
  const guint8 *head; /* its first bytes, or NULL */
  gsize head_size;
} StokerFileFacts;

/* @rules holds StokerClassRule, the first match winning; it may be NULL. */
StokerClass stoker_classify (const GArray *rules, const StokerFileFacts *file);

/* Readers of these take some columns and leave the rest, so bytes next to a read say little. */
gboolean stoker_is_columnar (const StokerFileFacts *file);

/* Code that is mapped, of which a process touches a small part. */
gboolean stoker_is_library (const StokerFileFacts *file);

/* For "NAME-0000K-of-0000N.EXT", the path of shard K + @step, wrapping around; else, or when back at K, NULL.
 */
char *stoker_shard_sibling (const char *path, guint step);

/* May files of the class be what a loader goes through? */
static inline gboolean
stoker_class_is_sample (StokerClass klass)
{
  return klass == STOKER_CLASS_DATASET || klass == STOKER_CLASS_TENSOR || klass == STOKER_CLASS_UNKNOWN;
}
