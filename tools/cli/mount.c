/* stoker mount, and stoker unmount. */
#include "daemon/writes/unflushed.h"
#include "tools/cli/cli.h"

#define IDLE_TIMEOUT (500 * STOKER_MS)

int
stoker_cli_mount (char **words)
{
  g_autoptr (StokerOptions) options = stoker_options_new ();
  g_autoptr (GPtrArray) operands = g_ptr_array_new ();
  g_autoptr (GError) error = NULL;
  if (!stoker_options_parse (options, words, operands, &error))
    return stoker_cli_report (error);
  if (operands->len != 2 || !*(char *)operands->pdata[0] || !*(char *)operands->pdata[1])
    return stoker_cli_usage_error ("mount", "needs a source and a mountpoint");

  if (!stoker_cli_check_relative (operands, &error))
    return stoker_cli_report (error);

  stoker_cli_warn_of_several_nodes (options, NULL);
  g_autofree char *mountpoint = stoker_cli_choose_mountpoint (operands->pdata[1], &error);
  if (!mountpoint)
    return stoker_cli_report (error);
  stoker_autofd int lock = stoker_mountpoint_lock (mountpoint);
  stoker_cli_send_other_journals (operands->pdata[0], options);
  if (options->foreground)
    return stoker_cli_serve_here (operands->pdata[0], mountpoint, options, lock);
  return stoker_cli_launch (operands->pdata[0], mountpoint, options, NULL, 0, &error)
             ? 0
             : stoker_cli_report (error);
}

/* A program that has just ended may still be closing its files. */
static gboolean
remove_when_idle (const StokerMount *mount, gboolean lazily, GError **error)
{
  for (gint64 deadline = stoker_now () + IDLE_TIMEOUT; stoker_now () < deadline; g_usleep (20 * STOKER_MS))
    if (stoker_mount_remove (mount, lazily, NULL))
      return TRUE;
  return stoker_mount_remove (mount, lazily, error);
}

static gboolean
unmount (const StokerMount *mount, gboolean lazily, gboolean *has_drained, GError **error)
{
  if (stoker_mount_is_dead (mount))
    return stoker_mount_clear_dead (mount, error)
           && (!mount->journal_dir || stoker_check_flushed (mount->journal_dir, error));
  /* First while the mount is there: that shows progress, and lets a `stoker-mpi flush` find it. */
  g_autoptr (json_t) first = stoker_cli_drain (mount);
  *has_drained = stoker_cli_tell_of_notes (mount, first);
  stoker_autofd int fd = stoker_mount_connect (mount, NULL);
  if (!remove_when_idle (mount, lazily, error))
    return FALSE;

  /* The daemon answers, or ends, once it has let go of the cache. */
  g_autoptr (json_t) request = json_pack ("{s:s}", "command", "stop");
  g_autoptr (json_t) last =
      fd >= 0 && stoker_wire_send (fd, request) ? stoker_wire_receive (fd, STOKER_WIRE_LARGEST_FRAME) : NULL;
  /* It may have seen the mount go, and ended, before it read that. */
  *has_drained &= stoker_cli_tell_of_notes (NULL, last);
  *has_drained &= stoker_cli_tell_of_unsent (last ? last : first);
  return TRUE;
}

int
stoker_cli_unmount (char **words)
{
  gboolean lazily = FALSE;
  const GOptionEntry entries[] = { { "lazy", .arg_data = &lazily }, { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("unmount", words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (g_strv_length (operands) != 1)
    return stoker_cli_usage_error ("unmount", "needs one mountpoint");

  g_autoptr (GError) error = NULL;
  g_autoptr (StokerMount) mount = stoker_cli_find_mount (operands[0], TRUE, &error);
  gboolean has_drained = TRUE;
  if (!mount || !unmount (mount, lazily, &has_drained, &error))
    return stoker_cli_report (error);
  return has_drained ? 0 : STOKER_EXIT_FAILURE;
}
