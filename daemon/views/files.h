/* The views that the kernel remembers. A node's key is a hash of its name and its edition, so a process that
 * takes over the mount can tell again what each one shows. Any thread. */
#pragma once

#include "cache/prefetch/readahead.h"
#include "daemon/views/places.h"

typedef struct StokerViewDraft StokerViewDraft;

typedef struct {
  atomic_uint refs;
  guint64 key;
  atomic_ullong node; /* 0 until it has been looked up */
  StokerViewPlace place;
  StokerView *view;
  guint64 size;
  gboolean is_model, is_writable;
  StokerViewDraft *draft; /* NULL unless it was made for writers */

  atomic_bool seems_cached;
  pthread_mutex_t lock;       /* innermost; guards the pointer below */
  StokerReadahead *readahead; /* NULL until the first read */
} StokerViewFile;

GHashTable *stoker_view_files_new (void);
/* Lets go of those that the kernel has forgotten. */
void stoker_view_files_expire (StokerViews *views);
/* And of those whose edition has not been used after @since. They are made again as after a restart. */
void stoker_view_files_shed (StokerViews *views, gint64 since);

/* Of a @place that has been found. Nothing leads to it before stoker_view_file_enter(). */
int stoker_view_file_new (const StokerViewPlace *place, guint64 key, StokerViewFile **file);
StokerViewFile *stoker_view_file_ref (StokerViewFile *file);
void stoker_view_file_unref (StokerViewFile *file);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerViewFile, stoker_view_file_unref)

/* The one that @place stands for, as the name @name in @parent. */
int stoker_view_file_at (const StokerViewPlace *place, guint64 parent, const char *name,
                         StokerViewFile **file);
/* Returns its node, and counts a lookup of that. */
guint64 stoker_view_file_enter (StokerViewFile *file, guint64 parent, const char *name);
/* Takes @call as the index does. -ESTALE if what the node showed is no longer to be had. */
int stoker_view_file_of (StokerViews *views, const StokerCall *call, guint64 node, StokerViewFile **file);

/* With the mountpoint, for messages. */
char *stoker_view_file_path (const StokerViewFile *file);
void stoker_view_file_describe (const StokerViewFile *file, StokerFound *found);
/* May the caller read all that it is made of? */
int stoker_view_file_check_rights (StokerViewFile *file, const StokerCall *call, gint64 since);
StokerEvictionHint stoker_view_file_claim (const StokerViewFile *file);
