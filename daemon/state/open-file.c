#include "daemon/state/open-file.h"

StokerOpenFile *
stoker_open_file_new (guint64 node, const StokerCreds *creds, int flags)
{
  StokerOpenFile *file = g_new (StokerOpenFile, 1);
  *file = (StokerOpenFile){ .refs = 1, .node = node, .creds = creds, .flags = flags };
  return file;
}

/* The kernel does not release a handle while a request on it is unanswered. */
StokerOpenFile *
stoker_open_file_find (StokerHandles *handles, guint64 node, guint64 handle)
{
  StokerOpenFile *file = stoker_handles_get (handles, node, handle);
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
stoker_open_file_publish (StokerHandles *handles, StokerOpenFile *file)
{
  file->refs++;
  guint32 kind = file->is_writer ? STOKER_HANDLE_WRITER + file->layer : STOKER_HANDLE_READER;
  return stoker_handles_open (
      handles, &(StokerHandleFacts){ file->node, file->request, file->creds, kind, file->flags, file->key },
      file);
}

void
stoker_open_files_inherit (StokerHandles *handles)
{
  StokerHandleFacts facts;
  for (guint64 handle = 0; stoker_handles_next (handles, &handle, &facts);) {
    if (facts.kind == STOKER_HANDLE_DIRECTORY)
      continue;
    StokerOpenFile *file = stoker_open_file_new (facts.node, facts.creds, (int)facts.flags);
    file->is_writer = facts.kind >= STOKER_HANDLE_WRITER;
    file->layer = file->is_writer ? facts.kind - STOKER_HANDLE_WRITER : STOKER_LAYER_SOURCE;
    file->key = facts.mark;
    stoker_handles_attach (handles, handle, &facts, file);
  }
}

GPtrArray *
stoker_open_files_of_layer (StokerHandles *handles, StokerLayer layer)
{
  GPtrArray *files = g_ptr_array_new ();
  StokerHandleFacts facts;
  for (guint64 handle = 0; stoker_handles_next (handles, &handle, &facts);)
    if (facts.kind == STOKER_HANDLE_WRITER + layer)
      g_ptr_array_add (files, stoker_handles_get (handles, facts.node, handle));
  return files;
}
