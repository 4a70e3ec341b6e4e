/* A GVariant dictionary, so that a later release can add to it. Paths are bytes. The options are kept as the
 * words and the config file's lines that gave them, because the file may have been changed or removed. */
#include "daemon/config/setup.h"

#include "lib/base/base.h"

#include <sys/mman.h>

static const struct {
  const char *key;
  gsize offset;
} texts[] = {
  { "source", offsetof (StokerSetup, places.source) },
  { "source-as-given", offsetof (StokerSetup, places.source_as_given) },
  { "mountpoint", offsetof (StokerSetup, places.mountpoint) },
  { "filesystem", offsetof (StokerSetup, places.filesystem) },
  { "name", offsetof (StokerSetup, name) },
  { "cache-dir", offsetof (StokerSetup, cache_dir) },
  { "program", offsetof (StokerSetup, program) },
};

int
stoker_setup_save (const StokerSetup *setup)
{
  const StokerOptions *options = setup->options;
  g_auto (GVariantDict) facts = G_VARIANT_DICT_INIT (NULL);
  for (gsize i = 0; i < G_N_ELEMENTS (texts); i++)
    if (G_STRUCT_MEMBER (char *, setup, texts[i].offset))
      g_variant_dict_insert (&facts, texts[i].key, "^ay", G_STRUCT_MEMBER (char *, setup, texts[i].offset));
  g_variant_dict_insert (&facts, "fingerprint", "t", setup->source_fingerprint);
  g_variant_dict_insert (&facts, "stderr", "b", setup->logs_to_stderr);
  if (setup->is_shared)
    g_variant_dict_insert (&facts, "share-key", "t", setup->share_key);
  g_variant_dict_insert (&facts, "words", "^aay", options->words);
  g_variant_dict_insert (&facts, "directory", "^ay", options->directory);
  g_variant_dict_insert (&facts, "stable", "^aay", options->stable_in_source);
  if (options->config_lines)
    g_variant_dict_insert (&facts, "config", "^aay", options->config_lines);

  g_autoptr (GVariant) whole = g_variant_ref_sink (g_variant_dict_end (&facts));
  int fd = memfd_create (STOKER_STORED_SETUP, MFD_CLOEXEC);
  if (fd >= 0 && stoker_pwrite_full (fd, g_variant_get_data (whole), g_variant_get_size (whole), 0) < 0)
    stoker_close (&fd);
  return fd;
}

gboolean
stoker_setup_load (StokerSetup *setup, int fd, GError **error)
{
  g_autoptr (GMappedFile) file = g_mapped_file_new_from_fd (fd, FALSE, error);
  if (!file)
    return FALSE;
  g_autoptr (GBytes) bytes = g_mapped_file_get_bytes (file);
  g_autoptr (GVariant) facts =
      g_variant_ref_sink (g_variant_new_from_bytes (G_VARIANT_TYPE_VARDICT, bytes, FALSE));

  *setup = (StokerSetup){ .options = stoker_options_new () };
  for (gsize i = 0; i < G_N_ELEMENTS (texts); i++)
    g_variant_lookup (facts, texts[i].key, "^ay", G_STRUCT_MEMBER_P (setup, texts[i].offset));
  g_variant_lookup (facts, "fingerprint", "t", &setup->source_fingerprint);
  g_variant_lookup (facts, "stderr", "b", &setup->logs_to_stderr);
  setup->is_shared = g_variant_lookup (facts, "share-key", "t", &setup->share_key);
  g_variant_lookup (facts, "directory", "^ay", &setup->options->directory);
  g_variant_lookup (facts, "stable", "^aay", &setup->options->stable_in_source);
  g_variant_lookup (facts, "config", "^aay", &setup->options->config_lines);

  g_auto (GStrv) words = NULL;
  g_autoptr (GPtrArray) operands = g_ptr_array_new ();
  if (!g_variant_lookup (facts, "words", "^aay", &words))
    return stoker_fail (error, STOKER_ERROR_FAILED, "serve", "the supervisor's record is of another release");
  return stoker_options_parse (setup->options, words, operands, error);
}
