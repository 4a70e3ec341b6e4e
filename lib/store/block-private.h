/* What block.c, block-files.c and block-values.c share. */
#pragma once

#include "lib/store/block-text.h"
#include "lib/store/block.h"
#include "lib/store/memo.h"

typedef struct {
  guint64 start;      /* in the table, in bytes */
  guint64 zeros_from; /* the file is known to be zero from here on */
  guint32 added;      /* to the header's sum, by writes that it does not have yet */
  gboolean unsynced;
} FileState;

struct StokerBlock {
  StokerIo *io;
  StokerBlockHeader header;
  gboolean has_header; /* a dataset's root has none */
  guint64 rows;
  GArray *attributes;
  gboolean header_changed, attributes_changed, assumes_zeros;
  StokerMemo *files;
  atomic_int close_failure; /* a negative errno from a file that the memo dropped */

  pthread_mutex_t lock; /* guards the items of states while rows are written */
  GArray *states;
};

#define FILE_OF(block, i) (&g_array_index ((block)->header.files, StokerBlockFile, i))
#define STATE_OF(block, i) (&g_array_index ((block)->states, FileState, i))
#define REFUSE(block, ...) stoker_io_fail ((block)->io, error, STOKER_ERROR_USAGE, "", __VA_ARGS__)

/* Reads or writes bytes of the table as they are stored. Any thread. */
gboolean stoker_block_transfer (StokerBlock *block, gboolean writing, guint64 offset, gsize size,
                                guint8 *bytes, GError **error);
/* Makes data file @number, which the header does not have yet. */
gboolean stoker_block_make_zeros (StokerBlock *block, guint number, guint64 size, GError **error);
gboolean stoker_block_parse_type (const StokerBlock *block, const char *dtype, gboolean of_attribute,
                                  StokerItemType *type, GError **error);
