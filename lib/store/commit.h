/* A generation in the making, by one process or by many.
 *
 * One process begins and finishes. Others join with its ticket, write, and hand it their descriptions to
 * merge. Nothing shows before stoker_commit_finish(). One thread at a time uses a commit, but each appender
 * may have a thread of its own. After a failure the commit can only be freed. */
#pragma once

#include "lib/store/store.h"

typedef struct StokerCommit StokerCommit;

/* Follows the newest generation. @flags are those of stoker_store_persist(). @store must outlive it. */
StokerCommit *stoker_commit_begin (StokerStore *store, unsigned flags, GError **error);
/* Removes the files that it wrote, unless it was finished or described. */
void stoker_commit_free (StokerCommit *commit);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerCommit, stoker_commit_free)

/* As stoker_store_persist() would. The memory is not needed after the call. */
gboolean stoker_commit_write (StokerCommit *commit, const StokerTensorWrite *writes, gsize count,
                              GError **error);

/* Gives bytes of the @index-th tensor. Called from several threads, with whole items, and with whole rows if
 * it can be. */
typedef gboolean (*StokerPull) (gsize index, guint64 offset, gsize size, void *buffer, void *data,
                                GError **error);
/* Writes whole tensors that are not in memory, in parallel and with bounded memory. */
gboolean stoker_commit_pull (StokerCommit *commit, const StokerTensor *tensors, gsize count, StokerPull pull,
                             void *data, GError **error);

/* A whole tensor of a length that is not known yet: shape[0] is ignored. It holds at most 1 MiB. */
typedef struct StokerAppender StokerAppender;
/* The commit owns the result, and ends it when it is finished or described. */
StokerAppender *stoker_commit_append (StokerCommit *commit, const StokerTensor *tensor, GError **error);
gboolean stoker_appender_add (StokerAppender *appender, const void *rows, guint64 row_count, GError **error);
/* Optional: gives back its memory and its descriptor early. */
gboolean stoker_appender_end (StokerAppender *appender, GError **error);

/* Sets a member of the extra, and takes over @value. NULL removes it. Only on the commit that finishes. */
void stoker_commit_set_member (StokerCommit *commit, const char *key, json_t *value);
/* The same for each member of the JSON object @extra, which may be NULL. */
gboolean stoker_commit_set_extra (StokerCommit *commit, const char *extra, GError **error);

/* Returns the new generation, which is then the handle's base; or 0. */
guint64 stoker_commit_finish (StokerCommit *commit, GError **error);

/* ---- Many writers ---- */

/* Before handing out the ticket. Makes the store if need be, and from now on stoker_commit_free() removes
 * every writer's files. */
gboolean stoker_commit_await_writers (StokerCommit *commit, GError **error);
/* Writers name the store by paths of their own, which may lead elsewhere. So the one that began posts a sign
 * in it, each that joins seeks that before it writes, and it is removed before the commit. */
gboolean stoker_commit_post_sign (StokerCommit *commit, GError **error);
gboolean stoker_commit_seek_sign (StokerCommit *commit, GError **error);
void stoker_commit_remove_sign (StokerCommit *commit);
/* Gives a new tensor its place in the order of tensors. A writer must then write it whole, or in slices. */
void stoker_commit_reserve (StokerCommit *commit, const StokerTensor *tensor);

/* A short text for g_free(). */
char *stoker_commit_ticket (const StokerCommit *commit);
/* Each process has a @writer number of its own; the one that began is 0. After the commit, a process that
 * joined calls stoker_store_set_base() with the outcome, be that 0. */
StokerCommit *stoker_commit_join (StokerStore *store, const char *ticket, guint writer, GError **error);

/* Writes rows @bounds[@slice] up to @bounds[@slice + 1] of a whole tensor, into files of their own in the
 * block that all writers share. Every writer gives the same @tensor and the same @slice_count + 1 @bounds,
 * which run from 0 to shape[0]. Each slice that has rows must be written once, and at least one slice must
 * be. The rows are at @data, or if @pull is given, come from it, with index 0 and offsets in the whole
 * tensor. */
gboolean stoker_commit_write_slice (StokerCommit *commit, const StokerTensor *tensor, const guint64 *bounds,
                                    gsize slice_count, gsize slice, StokerPull pull, const void *data,
                                    GError **error);

/* Syncs what a joined commit wrote, and returns a small JSON text about it, for g_free(). */
char *stoker_commit_describe (StokerCommit *commit, GError **error);
/* Several writers may each give a delta of one tensor: where rows repeat, the one merged last wins. */
gboolean stoker_commit_merge (StokerCommit *commit, const char *description, GError **error);
