/* The syntax of a config file's lines. What the names and values mean is in daemon/config/options.c. */
#pragma once

#include <glib.h>

typedef struct {
  char *name;  /* NULL for a blank line or a comment */
  char *value; /* NULL for a name that stands alone */
  gboolean has_open_quote;
} StokerConfigLine;

/* Cuts up @text, into which the result points. */
StokerConfigLine stoker_config_split (char *text);
/* Strips space, and then one pair of quotes, in place. */
char *stoker_config_unquote (char *text);
