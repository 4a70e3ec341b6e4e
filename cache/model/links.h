/* Where a symbolic link of the source must point when it is seen through the mount. Text only, no I/O. */
#pragma once

#include <glib.h>

/* The paths are absolute. */
typedef struct {
  char *source;          /* without links */
  char *source_as_given; /* absolute links may spell it this way */
  char *mountpoint;
  char *filesystem; /* the source's line in the mount table; NULL if the mount hides the source's path */
} StokerPlaces;

/* Translates @target, of the link at @path in the source. Sets @leaves if it leads out of the mount. */
char *stoker_link_translate (const StokerPlaces *places, const char *path, const char *target,
                             gboolean *leaves);

/* What to store on the source for a link that is made through the mount: a target inside the mount would
 * lead nowhere on another node. */
char *stoker_link_untranslate (const StokerPlaces *places, const char *target);
