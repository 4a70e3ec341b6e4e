/* A manifest, given the right checksum, and the views of what it describes. Every data file holds zeros. */
#include "lib/base/hash.h"
#include "lib/export/views.h"
#include "lib/store/snapshot.h"
#include "lib/store/view.h"
#include "tests/fuzz/fuzz.h"

static int
open_zeros (StokerIo *io, const char *path, StokerIoMode mode, void **file)
{
  g_assert_true (g_str_has_prefix (path, "blocks/") && !strstr (path, "/../"));
  *file = io;
  return 0;
}

static gint64
size_of_zeros (StokerIo *io, void *file)
{
  return 4 * STOKER_MIB;
}

static ssize_t
read_zeros (StokerIo *io, void *file, void *buffer, gsize size, guint64 offset)
{
  memset (buffer, 0, size);
  return (ssize_t)size;
}

static int
close_zeros (StokerIo *io, void *file)
{
  return 0;
}

static void
read_views (StokerManifest *manifest)
{
  static const StokerIoOps ops = { open_zeros, size_of_zeros, read_zeros, close_zeros, .list = NULL };
  g_autoptr (StokerIo) io = stoker_io_new (sizeof *io, &ops, "store", 1);
  g_autoptr (StokerSnapshot) snapshot = stoker_snapshot_new (io, manifest);
  g_auto (GStrv) paths = stoker_view_names (snapshot, TRUE);
  for (char **path = paths; *path && path < paths + 32; path++) {
    g_autoptr (StokerView) view = stoker_view_open (snapshot, *path, STOKER_ALL_ROWS, NULL);
    char bytes[512];
    guint64 size = view ? stoker_view_size (view) : 0, length = MIN (size, sizeof bytes);
    if (view)
      stoker_view_read (view, size - length, length, bytes, NULL);
  }
}

int
LLVMFuzzerTestOneInput (const uint8_t *data, size_t size)
{
  g_autoptr (GString) text = g_string_new (NULL);
  g_string_printf (text, "{\"checksum\":\"%016" G_GINT64_MODIFIER "x\",", stoker_hash (data, size, 0));
  g_string_append_len (text, (const char *)data, (gssize)size);
  g_autoptr (StokerManifest) manifest = stoker_manifest_parse (text->str, text->len, "manifest", NULL);
  if (!manifest)
    return 0;

  g_autoptr (GString) first = stoker_manifest_format (manifest);
  g_autoptr (StokerManifest) again = stoker_manifest_parse (first->str, first->len, "manifest", NULL);
  g_assert_nonnull (again);
  g_autoptr (GString) second = stoker_manifest_format (again);
  g_assert_true (g_string_equal (first, second));
  read_views (manifest);
  return 0;
}
