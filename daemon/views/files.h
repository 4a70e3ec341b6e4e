/* The views that the kernel remembers. A node's key is a hash of its name and its version, so a process that
 * takes over the mount can tell again what each one shows. Any thread. */
#pragma once

#include "cache/prefetch/readahead.h"
#include "daemon/views/draft-state.h"
#include "daemon/views/places.h"

#define STOKER_VIEW_KEY_MASK (G_MAXUINT64 >> 2) /* the bits of a key that a node has room for */
#define STOKER_VIEW_GENERATION_MASK 0xff        /* the bits that tell which generations it can belong to */

/* A stoker_box. */
typedef struct {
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
/* Frees the files that the kernel has forgotten. */
void stoker_view_files_expire (StokerViews *views);
/* Frees those whose version has not been used after @since. They are made again as after a restart. */
void stoker_view_files_evict (StokerViews *views, gint64 since);

/* @place must have been found. Nothing leads to the file before stoker_view_file_enter(). */
int stoker_view_file_new (const StokerViewPlace *place, guint64 key, StokerViewFile **file);
StokerViewFile *stoker_view_file_ref (StokerViewFile *file);
void stoker_view_file_unref (StokerViewFile *file);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerViewFile, stoker_view_file_unref)

/* Gives the file that @place stands for, as the name @name in @parent. */
int stoker_view_file_at (const StokerViewPlace *place, guint64 parent, const char *name,
                         StokerViewFile **file);
/* Returns the file's node, and counts a lookup of that. */
guint64 stoker_view_file_enter (StokerViewFile *file, guint64 parent, const char *name);

/* The key of the file that @name in @parent is in @version. Its low byte is that of the generation. */
guint64 stoker_view_file_key (const StokerViewVersion *version, guint64 parent, const char *name);
/* Returns a reference, or NULL. */
StokerViewFile *stoker_view_files_find (StokerViews *views, guint64 key);
/* Enters a file that has been made again for @node. */
void stoker_view_files_add (StokerViewFile *file, guint64 node);

/* Returns its path with the mountpoint, for messages. */
char *stoker_view_file_path (const StokerViewFile *file);
void stoker_view_file_describe (const StokerViewFile *file, StokerFound *found);
/* May the caller read all that the view is made of? */
int stoker_view_file_check_rights (StokerViewFile *file, const StokerCall *call, gint64 since);
StokerEvictionHint stoker_view_file_hint (const StokerViewFile *file);
