/* Files to import: .npy, .npz with its zip archive, safetensors and its index. */
#include "lib/store/input.h"
#include "tests/fuzz/fuzz.h"

#include <glib/gstdio.h>

static char *directory, *path;

static void
remove_directory (void)
{
  g_unlink (path);
  g_rmdir (directory);
}

int
LLVMFuzzerTestOneInput (const uint8_t *data, size_t size)
{
  /* An index names other files, so the input is alone in a directory. */
  if (!directory) {
    directory = g_dir_make_tmp ("stoker-fuzz-XXXXXX", NULL);
    path = g_build_filename (directory, "input", NULL);
    atexit (remove_directory);
  }
  g_unlink (path);
  g_assert_true (
      g_file_set_contents_full (path, (const char *)data, size, G_FILE_SET_CONTENTS_NONE, 0600, NULL));

  g_autoptr (GError) error = NULL;
  g_autoptr (StokerInput) input = stoker_input_open ((const char *[]){ path, NULL }, &error);
  g_assert_true (!input != !error);
  gsize count = 0;
  const StokerTensor *tensors = input ? stoker_input_tensors (input, &count) : NULL;
  for (gsize i = 0; i < count; i++) {
    gsize bytes = MIN (stoker_tensor_bytes (&tensors[i]), STOKER_MIB), half = bytes / 32 * 16;
    g_autofree guint8 *whole = g_malloc (bytes + 1), *tail = g_malloc (bytes - half + 1);
    if (stoker_input_pull (i, 0, bytes, whole, input, NULL)) {
      g_assert_true (stoker_input_pull (i, half, bytes - half, tail, input, NULL));
      g_assert_cmpmem (whole + half, bytes - half, tail, bytes - half);
    }
  }
  return 0;
}
