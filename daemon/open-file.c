#include "daemon/open-file.h"

StokerOpenFile *
stoker_open_file_new (guint64 node, const StokerCreds *creds, int flags)
{
  StokerOpenFile *file = g_new (StokerOpenFile, 1);
  *file = (StokerOpenFile){ .refs = 1, .node = node, .creds = creds, .flags = flags };
  return file;
}

/* The kernel does not release a handle while a request on it is unanswered. */
StokerOpenFile *
stoker_open_file_find (StokerDaemon *daemon, guint64 node, guint64 handle)
{
  StokerOpenFile *file = stoker_handles_get (daemon->handles, node, handle);
  if (file)
    file->refs++;
  return file;
}

void
stoker_open_file_unref (StokerOpenFile *file)
{
  if (--file->refs > 0)
    return;
  if (file->state)
    file->free_state (file->state);
  g_free (file);
}

guint64
stoker_open_file_publish (StokerDaemon *daemon, StokerOpenFile *file)
{
  file->refs++;
  return stoker_handles_open (daemon->handles, file->node, file);
}
