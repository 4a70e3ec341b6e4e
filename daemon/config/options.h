/* config/: a mount's options, and the setup that each serving process inherits.
 *
 * Invariants:
 * 1. One table drives the flags, the config file and the help text.
 * 2. A process's options never change. A reload starts another process with the new ones. */
#pragma once

#include "cache/model/classify.h"
#include "cache/source/s3/s3.h"
#include "lib/base/text.h"

#include <stdio.h>

typedef enum { STOKER_WRITES_THROUGH, STOKER_WRITES_BACK, STOKER_WRITES_COLLECTIVE } StokerWriteMode;

typedef struct {
  GPtrArray *cache_dirs; /* resolved */
  const char *cache_dir; /* the first of them, or NULL */
  StokerSize cache_size, memory, bandwidth;
  gboolean read_only, immutable, no_prefetch, allow_other, acl, follow_symlinks, foreground;
  gint64 ttl, source_timeout, idle_timeout;
  guint fetchers, max_open_files; /* 0: the default */
  guint disabled;                 /* as in StokerCacheSettings */
  StokerWriteMode writes;
  gboolean has_writes; /* given, even as the default */
  gint64 drain_timeout;
  GLogLevelFlags log_level;
  GArray *class_rules;    /* StokerClassRule */
  GPtrArray *stable;      /* as given */
  GStrv stable_in_source; /* see stable.h */

  char *source, *mountpoint; /* stand in for the operands */
  char *source_mount, *metrics;
  gboolean is_bucket; /* the source is */
  StokerS3Access bucket;
  gint64 wait_for_source;
  gboolean no_restart, no_list_views, noexec;

  /* What they were parsed from. The last two may be set beforehand. */
  GStrv words;
  gboolean config_was_stream; /* and cannot be read again */
  char *directory;            /* that relative paths start from */
  GStrv config_lines;
} StokerOptions;

StokerOptions *stoker_options_new (void);
void stoker_options_free (StokerOptions *options);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerOptions, stoker_options_free)

/* Applies the flags in @words over the file that --config names, and adds the other words to @operands
 * without copying them. Errors are STOKER_ERROR_USAGE. */
gboolean stoker_options_parse (StokerOptions *options, char **words, GPtrArray *operands, GError **error);

/* Equal for options that make the same mount, however they were spelt. */
guint64 stoker_options_fingerprint (const StokerOptions *options);
/* Adds to @seed the variables that say who reads a bucket, and where; for any other source, nothing. */
guint64 stoker_options_hash_environment (const StokerOptions *options, guint64 seed);

void stoker_options_print_help (FILE *stream);
/* The name of an option that differs, and that cannot change under a running mount; or NULL. */
const char *stoker_options_fixed_difference (const StokerOptions *a, const StokerOptions *b);

/* Otherwise the kernel opens files without a message. A bucket's opens are where its rights are checked. */
static inline gboolean
stoker_sees_opens (const StokerOptions *options)
{
  return !options->read_only || options->allow_other || options->is_bucket
         || (options->ttl == 0 && !options->immutable);
}
