/* What the project's own code may do with a bigfile block, beyond stoker.h. */
#pragma once

#include "lib/store/store.h"

/* Frees without flushing. */
void stoker_block_free (StokerBlock *block);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerBlock, stoker_block_free)

/* @io stands for the block's directory. Takes a reference to it. */
StokerBlock *stoker_block_open_io (StokerIo *io, GError **error);
/* Closes the data files that no call is using. Any thread. */
void stoker_block_trim (StokerBlock *block);
guint64 stoker_block_row_bytes (const StokerBlock *block);

/* Any bytes of the table, with numbers little-endian. Any thread. */
gboolean stoker_block_read_bytes (StokerBlock *block, guint64 offset, gsize size, void *buffer,
                                  GError **error);
void stoker_block_needs (StokerBlock *block, guint64 offset, guint64 size, StokerNeed need, void *data);

/* For many processes that write one block. Each opens it and writes rows that no other does. All then take
 * their sums, which leaves them nothing to put in the header; one adds the total of all, modulo 2^32, and
 * flushes. @sums has an item for each data file. Taking syncs the rows. */
gboolean stoker_block_take_sums (StokerBlock *block, guint32 *sums, GError **error);
void stoker_block_add_sums (StokerBlock *block, const guint32 *sums);
/* Promises that the rows which this handle writes are still zero, so it need not read them first. A handle
 * knows that by itself of the files that it made. */
void stoker_block_assume_zeros (StokerBlock *block, gboolean zeros);
