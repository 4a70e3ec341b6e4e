#pragma once

#include <glib.h>
#include <sys/types.h>

/* Makes the directory if need be, and returns a descriptor of it with its mode set to @mode, or -1.
 * Refuses a link, and a directory that another user has put there first. */
int stoker_private_dir_open (const char *path, mode_t mode, GError **error);
