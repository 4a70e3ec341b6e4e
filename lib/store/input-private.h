/* The inside of a StokerInput, shared by the files that open and read one. */
#pragma once

#include "lib/store/formats/zip.h"
#include "lib/store/input.h"
#include "lib/store/memo.h"

/* Where a tensor's bytes are: in a block, a snapshot, or else a file. */
typedef struct {
  StokerBlock *block;
  StokerSnapshot *snapshot;

  const char *path;    /* one of the input's strings, whose address is the file's key */
  const char *subject; /* for messages */
  guint64 offset;      /* of the data; in an archive, within the member */
  gboolean big_endian, fortran_order;

  gboolean archived;
  StokerZipMember member; /* without its name */
  guint64 member_offset;  /* in the archive */
  guint64 spool_offset;   /* where a deflated member is unpacked */
  pthread_mutex_t lock;
  gboolean unpacked; /* and its CRC checked; guarded by lock */
} StokerOrigin;

struct StokerInput {
  GArray *tensors;
  GPtrArray *origins;
  GHashTable *places; /* name -> index, plus one */
  GStringChunk *strings;
  json_t *extra;
  StokerMemo *files; /* open ones */
  StokerMemo *spool; /* one item: a nameless file for deflated members */
  guint64 spool_size;
};

/* Adds a tensor, and returns its origin to fill in. */
StokerOrigin *stoker_input_add (StokerInput *input, const StokerTensor *tensor, const char *subject,
                                GError **error);
/* A member of the extra that is an object, made if need be. */
json_t *stoker_input_section (StokerInput *input, const char *key);

/* input-files.c */
gboolean stoker_input_add_file (StokerInput *input, const char *path, GError **error);
/* Opens a regular file. Returns -1 on failure. */
int stoker_input_open_file (const char *path, guint64 *size, GError **error);

/* input-blocks.c: a block or a dataset. Sets @found if @path is one. */
gboolean stoker_input_add_blocks (StokerInput *input, const char *path, gboolean *found, GError **error);
