/* What is attached to the handle of an open file. Any thread. */
#pragma once

#include "daemon/state/handles.h"
#include "daemon/state/nodes.h"

typedef struct {
  guint64 node;
  guint64 request; /* the number of the one that opened it */
  const StokerCreds *creds;
  int flags;          /* open(2)'s */
  gboolean is_writer; /* it was opened by a change */

  /* Set by the provider that opened it as a writer, before anybody else sees it. */
  StokerLayer layer;
  guint64 key; /* outlives the process with the members above, to find the state by */
  void *state;
  GDestroyNotify free_state; /* must not block */
} StokerOpenFile;

StokerOpenFile *stoker_open_file_new (guint64 node, const StokerCreds *creds, int flags);
/* A reference, or NULL. Call it before the request that names @handle can have been answered. */
StokerOpenFile *stoker_open_file_find (StokerHandles *handles, guint64 node, guint64 handle);
StokerOpenFile *stoker_open_file_ref (StokerOpenFile *file);
void stoker_open_file_unref (StokerOpenFile *file);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerOpenFile, stoker_open_file_unref)

/* Gives it a handle, which takes a reference of its own. */
guint64 stoker_open_file_publish (StokerHandles *handles, StokerOpenFile *file);

/* Makes the open files of the process before anew, each without its state. */
void stoker_open_files_inherit (StokerHandles *handles);
/* Those of them that a layer opened for writing, for it to give them state before requests are served. */
GPtrArray *stoker_open_files_of_layer (StokerHandles *handles, StokerLayer layer);
