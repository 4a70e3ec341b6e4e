/* An area is the folder in which one mount at a time caches one source. docs/formats.md describes its files.
 *
 * Each function takes a descriptor of the folder. Only files with the names that these functions use are ever
 * deleted. Any thread. */
#pragma once

#include <glib.h>

/* An area's account with the other users of its directory, in bytes on the disk. It is stored as it is. */
typedef struct {
  guint64 limit;    /* the mount's limit on the whole directory; 0 once it has closed */
  guint64 reserved; /* the most that the area and the mount's journal take */
  guint64 wanted;   /* what the mount would like that to be */
  guint64 fixed;    /* the part that nobody else may have: pinned data and unflushed writes */
  guint64 pinned;   /* the pinned data alone */
  guint64 journal;  /* the number of the mount's journal directory, or 0 */
  gint64 used_at;   /* microseconds on the wall clock */
} StokerAreaAccount;

/* The name of a source's area. @number counts the mounts of that source that run at once, from 1. */
char *stoker_area_name (guint64 source_fingerprint, guint number);
/* The names of the areas in the folder @top. NULL in a shortage of descriptors or memory. */
GPtrArray *stoker_area_list (int top);
/* Returns a descriptor or a negative errno. */
int stoker_area_open (int top, const char *name);

/* The path of its source, or NULL with a negative errno in @result. */
char *stoker_area_load_source (int area, int *result);
int stoker_area_save_source (int area, const char *source);

/* FALSE, and all zeros, if it is missing or damaged. */
gboolean stoker_area_load_account (int area, StokerAreaAccount *account);
void stoker_area_save_account (int area, const StokerAreaAccount *account);

/* NULL if there are none. */
GBytes *stoker_area_load_aliases (int area);
void stoker_area_save_aliases (int area, GBytes *aliases);

/* Returns a descriptor, with O_DIRECT where the filesystem has it, or a negative errno. */
int stoker_area_open_segment (int area, guint32 segment, int flags);
void stoker_area_delete_segment (int area, guint32 segment);
/* Their numbers as guint32, the oldest first. NULL in a shortage. */
GArray *stoker_area_list_segments (int area);
guint64 stoker_area_segment_bytes (int area, guint32 segment);

/* SQLite needs a path, so this takes the area's. */
char *stoker_area_catalog_path (const char *area_path);
void stoker_area_delete_catalog (int area);

/* What all but the segments takes on the disk. */
guint64 stoker_area_overhead (int area);
/* What all of it takes. This looks at every segment. */
guint64 stoker_area_measure (int area);

/* Deletes its files. FALSE in a shortage. */
gboolean stoker_area_empty (int area);
