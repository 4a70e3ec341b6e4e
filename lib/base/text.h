/* Text as people type it and as they should see it. */
#pragma once

#include <glib.h>

/* One line of valid UTF-8: control characters and stray bytes become \xNN. */
char *stoker_text_printable (const char *text);

/* A size in bytes, or a share of a whole that the user of the size knows. */
typedef struct {
  gboolean given;
  gboolean relative;
  guint64 bytes;
  double fraction;
} StokerSize;

/* "512M", "1.5G", "2GiB", "2 gb", "80%". Every unit is a power of 1024. */
gboolean stoker_size_parse (const char *text, StokerSize *size);
guint64 stoker_size_resolve (const StokerSize *size, guint64 whole, guint64 fallback);
char *stoker_size_format (guint64 bytes);

/* "30", "0.5", "200ms", "90s", "5m", "1h", "2d". */
gboolean stoker_duration_parse (const char *text, gint64 *microseconds);

/* How many one-letter edits turn @a into @b. */
guint stoker_text_distance (const char *a, const char *b);
