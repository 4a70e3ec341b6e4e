/* The tensors of files to import: .npy, .npz, .safetensors, a safetensors index, a bigfile dataset or block,
 * or a store. The kind is told by the contents. */
#pragma once

#include "lib/store/store.h"

typedef struct StokerInput StokerInput;

/* @paths ends in NULL. Refuses two tensors of one name. */
StokerInput *stoker_input_open (const char *const *paths, GError **error);
void stoker_input_free (StokerInput *input);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerInput, stoker_input_free)

const StokerTensor *stoker_input_tensors (const StokerInput *input, gsize *count);
/* The index of a tensor, or -1. */
gssize stoker_input_find (const StokerInput *input, const char *name);
/* What an import adds to the extra, as a JSON object. Do not change it. */
json_t *stoker_input_extra (const StokerInput *input);

/* Whole items of the @index-th tensor, row-major and little-endian whatever the file has. Any thread. This is
 * a StokerPull. A compressed array is unpacked into $TMPDIR at its first read. */
gboolean stoker_input_pull (gsize index, guint64 offset, gsize size, void *buffer, void *input,
                            GError **error);
