/* Gives a fuzz target each file of a directory, whole and cut short. */
#include "tests/fuzz/fuzz.h"

int
main (int argc, char **argv)
{
  g_autoptr (GDir) directory = argc == 2 ? g_dir_open (argv[1], 0, NULL) : NULL;
  guint seeds = 0;
  for (const char *name = NULL; directory && (name = g_dir_read_name (directory)); seeds++) {
    g_autofree char *path = g_build_filename (argv[1], name, NULL), *bytes = NULL;
    gsize size = 0;
    if (!g_file_get_contents (path, &bytes, &size, NULL))
      g_error ("cannot read %s", path);
    for (gsize length = size; length; length -= MAX (length / 64, 1)) {
      g_autofree uint8_t *exact = g_memdup2 (bytes, length);
      LLVMFuzzerTestOneInput (exact, length);
    }
  }
  return seeds ? 0 : 1;
}
