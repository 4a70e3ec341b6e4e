#include "daemon/state/open-file.h"

#include "lib/base/box.h"

StokerOpenFile *
stoker_open_file_new (guint64 node, const StokerCreds *creds, int flags)
{
  StokerOpenFile *file = stoker_box_new (StokerOpenFile);
  *file = (StokerOpenFile){ .node = node, .creds = creds, .flags = flags };
  return file;
}

/* The kernel does not release a handle while a request on it is unanswered. */
StokerOpenFile *
stoker_open_file_find (StokerHandles *handles, guint64 node, guint64 handle)
{
  StokerOpenFile *file = stoker_handles_get (handles, node, handle);
  return file ? stoker_open_file_ref (file) : NULL;
}

StokerOpenFile *
stoker_open_file_ref (StokerOpenFile *file)
{
  return stoker_box_acquire (file);
}

static void
clear_file (void *data)
{
  StokerOpenFile *file = data;
  if (file->state)
    file->free_state (file->state);
}

void
stoker_open_file_unref (StokerOpenFile *file)
{
  stoker_box_release (file, clear_file);
}

guint64
stoker_open_file_publish (StokerHandles *handles, StokerOpenFile *file)
{
  stoker_open_file_ref (file);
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
