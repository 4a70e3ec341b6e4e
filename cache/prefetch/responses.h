/* The prefetcher's longer answers, each in a file of its own. Unless it says otherwise, a function here is
 * called by a FUSE worker and does not block. */
#pragma once

#include "cache/prefetch/load.h"

/* Who was last seen reading. */
typedef struct {
  guint32 id;
  gint64 seen_at;
} StokerReader;

/* Pushed data is read unseen, so silence alone takes longer to mean that it has gone. */
gboolean stoker_reader_is_gone (StokerReader reader);

/* whole.c: fetches all of a file, starting wherever its reader is, and then a model's other shards. */

typedef struct StokerWholes StokerWholes;
StokerWholes *stoker_wholes_new (StokerCache *cache);
/* Tells a fetch that is under way where its reader is. FALSE if there is none. */
gboolean stoker_wholes_steer (StokerWholes *wholes, const StokerFile *file, guint64 offset, guint32 reader);
void stoker_wholes_start (StokerWholes *wholes, StokerFile *file, const StokerLoad *load, gboolean is_model,
                          guint64 offset, guint32 reader);
/* In a hub cache, only a link's name tells which shard its blob is. */
void stoker_wholes_note_link (StokerWholes *wholes, const char *path, const char *target);

/* fill.c: fetches the directories in which a shuffled dataset is being read. */

typedef struct StokerFill StokerFill;
StokerFill *stoker_fill_new (StokerCache *cache);
/* @widen is a directory to take whole, or NULL. */
void stoker_fill_note (StokerFill *fill, const StokerLoad *load, const char *path, const char *widen,
                       guint32 reader);
/* A file of the config class has been read among the samples. */
void stoker_fill_note_sidecar (StokerFill *fill, const char *path);

/* follow.c: keeps the next files fetched, ahead of one reader that takes them in order. */

typedef struct StokerFollow StokerFollow;
StokerFollow *stoker_follow_new (StokerCache *cache);
/* It stays below @top, or in the file's directory if that is NULL. */
void stoker_follow_note (StokerFollow *follow, const StokerLoad *load, const StokerVisit *visit,
                         const StokerTreeAdvice *advice, const char *top);
