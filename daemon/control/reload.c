#include "daemon/control/reload.h"

#include "daemon/config/stable.h"
#include "daemon/protocol/wire.h"
#include "daemon/state/fdstore.h"
#include "daemon/vfs/vfs.h"

#define NEXT_SETUP "next-setup"
#define CLIENT "reloader"

static atomic_bool is_reloading;

gboolean
stoker_reload_inherit (StokerSetup *setup, GError **error)
{
  stoker_autofd int in_force = (int)stoker_fdstore_take_one (STOKER_STORED_SETUP).fd;
  StokerStoredFd next = stoker_fdstore_take_one (NEXT_SETUP);
  stoker_autofd int on_trial = (int)next.fd;
  stoker_fdstore_drop (NEXT_SETUP, 0);
  gboolean is_its_turn = on_trial >= 0 && next.facts[0] == stoker_shared_status ()->lives;
  return stoker_setup_load (setup, is_its_turn ? on_trial : in_force, error);
}

void
stoker_reload_conclude (const StokerSetup *setup)
{
  stoker_autofd int saved = stoker_setup_save (setup);
  stoker_autofd int program = open ("/proc/self/exe", O_PATH | O_CLOEXEC);
  if (saved >= 0)
    stoker_fdstore_put (STOKER_STORED_SETUP, 0, saved, NULL, 0);
  if (program >= 0)
    stoker_fdstore_put (STOKER_STORED_PROGRAM, 0, program, NULL, 0);

  StokerStoredFd asked = stoker_fdstore_take_one (CLIENT);
  stoker_autofd int client = (int)asked.fd;
  if (client < 0)
    return;
  g_autofree char *failure = g_strconcat ("nothing was changed: ", stoker_shared_status ()->last_end, NULL);
  g_autoptr (json_t) answer = asked.facts[0] == stoker_shared_status ()->lives
                                  ? json_pack ("{s:s, s:i}", "version", STOKER_VERSION, "pid", (int)getpid ())
                                  : json_pack ("{s:o}", "error", stoker_json_text (failure));
  stoker_fdstore_drop (CLIENT, 0);
  stoker_wire_send (client, answer);
}

static StokerOptions *
read_options_again (const StokerOptions *old, GError **error)
{
  g_autoptr (StokerOptions) options = stoker_options_new ();
  g_autoptr (GPtrArray) operands = g_ptr_array_new ();
  options->directory = g_strdup (old->directory);
  options->config_lines = old->config_was_stream ? g_strdupv (old->config_lines) : NULL;
  if (!stoker_options_parse (options, old->words, operands, error))
    return NULL;
  const char *fixed = stoker_options_fixed_difference (old, options);
  if (!fixed && stoker_sees_opens (old) != stoker_sees_opens (options))
    fixed = "ttl, to or from 0";
  if (!fixed)
    return g_steal_pointer (&options);
  stoker_fail (error, STOKER_ERROR_USAGE, fixed, "cannot change while it is mounted");
  return NULL;
}

gboolean
stoker_reload_prepare (const StokerSetup *setup, const StokerSource *source, int client, GError **error)
{
  if (stoker_shared_status ()->last_life || stoker_shared_status ()->stopping)
    return stoker_fail (error, STOKER_ERROR_FAILED, "reload", "this mount %s",
                        stoker_shared_status ()->stopping ? "is ending"
                                                          : "cannot restart its serving process");
  g_autoptr (StokerOptions) options = read_options_again (setup->options, error);
  if (!options || !stoker_stable_resolve (options, source, error))
    return FALSE;
  StokerSetup next = *setup;
  next.options = options;
  stoker_autofd int program = open (setup->program, O_PATH | O_CLOEXEC);
  stoker_autofd int saved = program < 0 ? -1 : stoker_setup_save (&next);
  if (saved < 0)
    return stoker_fail_errno (error, setup->program, "cannot start the program", errno);
  if (atomic_exchange (&is_reloading, TRUE))
    return stoker_fail (error, STOKER_ERROR_BUSY, "reload", "another is under way");

  guint64 turn = stoker_shared_status ()->lives + 1;
  stoker_fdstore_put (CLIENT, 0, client, &turn, 1);
  stoker_fdstore_put (NEXT_SETUP, 0, saved, &turn, 1);
  stoker_fdstore_put (STOKER_STORED_NEXT_PROGRAM, 0, program, NULL, 0);
  return TRUE;
}
