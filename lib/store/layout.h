/* Building a StokerView, from its first byte to its last. */
#pragma once

#include "lib/store/handle.h"
#include "lib/store/view.h"

/* Some rows of one of a snapshot's tensors. */
typedef struct {
  const StokerTensor *tensor;
  guint64 first_row, row_count;
} StokerPart;

StokerPart stoker_part_of_shard (const StokerTensor *tensor, StokerShard shard);
guint64 stoker_part_bytes (const StokerPart *part);
/* The part as a tensor that borrows @room. With @as_typestr, items of F4 and F6 are counted in bytes. */
StokerTensor stoker_part_tensor (const StokerPart *part, gboolean as_typestr, guint64 room[STOKER_MAX_DIMS]);

/* @snapshot may be NULL if there will be no parts. */
StokerView *stoker_view_new (StokerSnapshot *snapshot);
void stoker_view_add_bytes (StokerView *view, const void *bytes, gsize size);
void stoker_view_add_part (StokerView *view, const StokerPart *part);
/* Takes over @block. */
void stoker_view_add_block (StokerView *view, StokerBlock *block);
/* What stoker_view_tensor() tells. */
void stoker_view_set_subject (StokerView *view, const StokerPart *part);

/* Writes a file, which appears whole or not at all, on at most @threads threads. @meter may be NULL. */
gboolean stoker_view_save (StokerView *view, const char *path, guint threads, StokerMeter *meter,
                           GError **error);

/* The formats. */
StokerView *stoker_npy_view (StokerSnapshot *snapshot, const StokerPart *part);
StokerView *stoker_safetensors_view (StokerSnapshot *snapshot, StokerShard shard);
StokerView *stoker_pt_view (StokerSnapshot *snapshot, StokerShard shard);

/* The name that stoker_view_file_name() made @stem of, or else a copy of @stem. */
char *stoker_name_of_stem (const char *stem);
