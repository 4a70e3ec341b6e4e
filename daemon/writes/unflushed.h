/* What a mount whose processes have all died has left in its cache directory. */
#pragma once

#include <glib.h>

/* Fails, and says what to do, unless all that was written is on the share as it was made. */
gboolean stoker_check_flushed (const char *cache_dir, GError **error);
