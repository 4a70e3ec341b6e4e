/* libstoker: a store of tensors that is persisted by dirty rows, and bigfile blocks.
 *
 * Build with `pkg-config --cflags --libs stoker`. The manual's store.md has the guarantees.
 *
 * A call that can fail takes a last argument `StokerError **error`, which may be NULL and must otherwise
 * point to NULL. On failure the call returns false, 0 or NULL, and the caller owns *error. Functions that
 * free accept NULL. The library never logs, and keeps no thread but that of a background persist.
 *
 * Beside the caller's memory, a persist needs 32 MiB and 32 bytes for each dirty row. A snapshot needs at
 * most 32 MiB, 128 open files, and 40 bytes for each 64 KiB of deltas. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stoker-error.h>

#ifdef __cplusplus
extern "C" {
#endif

STOKER_API const char *stoker_version (void);
/* Frees a string that the caller owns. */
STOKER_API void stoker_free (void *memory);

/* ---- Tensors ---- */

/* Those of safetensors, and C128. */
typedef enum {
  STOKER_DTYPE_NONE,
  STOKER_DTYPE_BOOL,
  STOKER_DTYPE_U8,
  STOKER_DTYPE_I8,
  STOKER_DTYPE_U16,
  STOKER_DTYPE_I16,
  STOKER_DTYPE_U32,
  STOKER_DTYPE_I32,
  STOKER_DTYPE_U64,
  STOKER_DTYPE_I64,
  STOKER_DTYPE_F16,
  STOKER_DTYPE_BF16,
  STOKER_DTYPE_F32,
  STOKER_DTYPE_F64,
  STOKER_DTYPE_C64,
  STOKER_DTYPE_C128,
  STOKER_DTYPE_F8_E4M3,
  STOKER_DTYPE_F8_E5M2,
  STOKER_DTYPE_F8_E4M3FNUZ,
  STOKER_DTYPE_F8_E5M2FNUZ,
  STOKER_DTYPE_F8_E8M0,
  STOKER_DTYPE_F6_E2M3,
  STOKER_DTYPE_F6_E3M2,
  STOKER_DTYPE_F4,
} StokerDtype;

/* Names are those of safetensors: "F32", "BF16". What is unknown gives NULL, STOKER_DTYPE_NONE or 0. */
STOKER_API const char *stoker_dtype_name (StokerDtype dtype);
STOKER_API StokerDtype stoker_dtype_parse (const char *name);
STOKER_API unsigned stoker_dtype_bits (StokerDtype dtype);

#define STOKER_MAX_DIMS 32
#define STOKER_MAX_NAME 4096

/* Data is always packed, row-major and little-endian. */
typedef struct {
  const char *name; /* UTF-8, 1 to STOKER_MAX_NAME bytes; anything but "__metadata__" */
  const uint64_t *shape;
  uint32_t ndim; /* 0 for a scalar */
  StokerDtype dtype;
} StokerTensor;

/* Rows are counted along the first dimension. A scalar has one; so has a tensor of F4 or F6 whose rows would
 * not be whole bytes. */
STOKER_API uint64_t stoker_tensor_rows (const StokerTensor *tensor);
STOKER_API uint64_t stoker_tensor_row_bytes (const StokerTensor *tensor);
STOKER_API uint64_t stoker_tensor_bytes (const StokerTensor *tensor);

/* ---- Stores ---- */

/* A handle. It remembers its *base*: the generation that it last restored or committed. Any thread may use
 * it; its persists run one after another. */
typedef struct StokerStore StokerStore;

/* The path may be missing or an empty directory. The first commit then makes the store. */
#define STOKER_STORE_CREATE 1u

STOKER_API StokerStore *stoker_store_open (const char *path, unsigned flags, StokerError **error);
/* Waits for a background persist. Snapshots and pending handles stay valid. */
STOKER_API void stoker_store_close (StokerStore *store);

/* The numbers of the generations, oldest first. The caller frees *generations with stoker_free(). */
STOKER_API bool stoker_store_generations (StokerStore *store, uint64_t **generations, size_t *count,
                                          StokerError **error);

/* 0 means none: before the first restore or commit, and after a persist that failed while writing. */
STOKER_API uint64_t stoker_store_base (StokerStore *store);
/* For a caller who knows by other means which generation its rows belong to. */
STOKER_API void stoker_store_set_base (StokerStore *store, uint64_t generation);

/* ---- Persisting ---- */

typedef enum {
  STOKER_WRITE_WHOLE,  /* data is the tensor, which replaces any of that name */
  STOKER_WRITE_DIRTY,  /* data is the tensor; only the listed rows, and rows that it has grown by, are read */
  STOKER_WRITE_UPDATE, /* data is one row for each listed row; of repeats the last wins */
  STOKER_WRITE_REMOVE, /* only tensor.name counts */
} StokerPersistMode;

/* DIRTY and UPDATE are deltas. They need a base that is the newest generation, and in it a tensor of the same
 * dtype and row shape. A larger shape[0] grows the tensor; new rows that an UPDATE does not list are zero. In
 * an UPDATE, a shape[0] of 0 stands for the present number of rows. */
typedef struct {
  StokerTensor tensor;
  const void *data;
  uint64_t size;       /* of data, in bytes; checked */
  const int64_t *rows; /* in any order, with repeats */
  uint64_t row_count;
  StokerPersistMode mode;
} StokerTensorWrite;

/* Tensors that are not named, and the extra, do not carry over. */
#define STOKER_PERSIST_REPLACE 1u

/* Commits one generation, atomically and durably, and returns its number. Tensors that are not named carry
 * over. @extra is NULL or a JSON object, whose members replace those of the last generation's extra; a null
 * removes one. */
STOKER_API uint64_t stoker_store_persist (StokerStore *store, const StokerTensorWrite *writes, size_t count,
                                          const char *extra, unsigned flags, StokerError **error);

typedef struct StokerPending StokerPending;

/* The same, in the background. Waits for the handle's previous persist, checks the arguments, and returns as
 * soon as it has copied what it must write. */
STOKER_API StokerPending *stoker_store_persist_start (StokerStore *store, const StokerTensorWrite *writes,
                                                      size_t count, const char *extra, unsigned flags,
                                                      StokerError **error);
/* Waits at most @timeout_ms, or without limit if that is negative. Returns whether the persist has ended. */
STOKER_API bool stoker_pending_wait (StokerPending *pending, int64_t timeout_ms);
/* Waits, and returns what stoker_store_persist() would have. May be called more than once. */
STOKER_API uint64_t stoker_pending_result (StokerPending *pending, StokerError **error);
/* Does not wait, and does not cancel. */
STOKER_API void stoker_pending_free (StokerPending *pending);

/* ---- Restoring ---- */

/* One generation. It never changes, and any number of threads may read it at once. */
typedef struct StokerSnapshot StokerSnapshot;

/* Generation 0 is the newest, after the handle's background persist has ended. */
STOKER_API StokerSnapshot *stoker_snapshot_open (StokerStore *store, uint64_t generation,
                                                 StokerError **error);
STOKER_API void stoker_snapshot_close (StokerSnapshot *snapshot);

/* What these return belongs to the snapshot. Tensors are in the order in which they were first persisted. */
STOKER_API uint64_t stoker_snapshot_generation (const StokerSnapshot *snapshot);
STOKER_API const StokerTensor *stoker_snapshot_tensors (const StokerSnapshot *snapshot, size_t *count);
STOKER_API const StokerTensor *stoker_snapshot_find (const StokerSnapshot *snapshot, const char *name);
STOKER_API const char *stoker_snapshot_extra (const StokerSnapshot *snapshot); /* a JSON object */

typedef struct {
  const char *name;
  uint64_t first_row;
  uint64_t row_count;
  void *data;
  uint64_t size; /* of data, in bytes; it must be that of the rows */
} StokerTensorRead;

/* Reads in parallel, and checks every byte against its checksum. Wrong arguments leave the destinations
 * untouched; after any other failure their contents are undefined. */
STOKER_API bool stoker_snapshot_read (StokerSnapshot *snapshot, const StokerTensorRead *reads, size_t count,
                                      StokerError **error);
/* The same, and on success the snapshot becomes the handle's base. @count may be 0. */
STOKER_API bool stoker_store_restore (StokerStore *store, StokerSnapshot *snapshot,
                                      const StokerTensorRead *reads, size_t count, StokerError **error);

/* ---- Upkeep ---- */

/* Called with bytes, by one thread at a time. */
typedef void (*StokerProgress) (uint64_t done, uint64_t total, void *data);
/* Reports the progress of this handle's whole writes, compactions and verifications. */
STOKER_API void stoker_store_set_progress (StokerStore *store, StokerProgress progress, void *data);

#define STOKER_DEFAULT_GRACE_SECONDS 3600

/* If the newest generation has deltas, commits one with the same contents and none; a handle whose base was
 * the former may go on persisting deltas. Then drops all but the newest @keep generations (0 keeps all), and
 * deletes the files of generations dropped at least @grace_seconds ago, and those of failed commits.
 *
 * Returns JSON for stoker_free(): generation, rewritten_bytes, dropped_generations, removed_files. */
STOKER_API char *stoker_store_compact (StokerStore *store, uint64_t keep, uint64_t grace_seconds,
                                       StokerError **error);

/* Reads all of @generation, or of every generation for 0. Damage is reported, and is no failure.
 *
 * Returns JSON for stoker_free(): ok, generations, newest_whole_generation (or null), checked_bytes,
 * hidden_files, and problems, each with generations, tensor, first_row, end_row, file and message. */
STOKER_API char *stoker_store_verify (StokerStore *store, uint64_t generation, StokerError **error);

/* Writes a generation (0: the newest) as "safetensors" or "pt", to the file @path, or as "npy" or "bigfile",
 * into the directory @path. A file appears whole or not at all. */
STOKER_API bool stoker_store_export (StokerStore *store, uint64_t generation, const char *format,
                                     const char *path, StokerError **error);
/* Commits the tensors of .npy, .npz and .safetensors files, safetensors indexes, bigfile datasets and stores
 * as one generation, and returns its number. @paths ends in NULL. */
STOKER_API uint64_t stoker_store_import (StokerStore *store, const char *const *paths, StokerError **error);

/* ---- bigfile blocks ----
 *
 * A block is a directory that holds a table of rows, each of `nmemb` items. Types are bigfile's own: a byte
 * order (<, > or =; may be left out), a kind (b, i, u, f, c or S) and a width in bytes, as in "<f4". Numbers
 * are cast between any kinds and widths that C has, except from complex to real; any type can change its byte
 * order.
 *
 * Unlike upstream's library, this one also casts numbers of 1 and 2 bytes, and reads a block whose empty data
 * files are missing. Like it, it reverses a big-endian complex number whole.
 *
 * Any number of threads may read and write rows at once. Other calls need the block to themselves. */
typedef struct StokerBlock StokerBlock;

/* Makes @path and its parents, and refuses to replace a block. Data file i has @file_rows[i] rows of zeros.
 * With a NULL @dtype the block holds attributes alone; "DATASET/." then names a dataset's root. */
STOKER_API StokerBlock *stoker_block_create (const char *path, const char *dtype, uint64_t nmemb,
                                             const uint64_t *file_rows, size_t file_count,
                                             StokerError **error);
/* Also opens a dataset's root, if that has attributes. */
STOKER_API StokerBlock *stoker_block_open (const char *path, StokerError **error);
/* Syncs written rows, and replaces the header and the attributes atomically if they have changed. */
STOKER_API bool stoker_block_flush (StokerBlock *block, StokerError **error);
/* Flushes, and frees the block whether or not that worked. */
STOKER_API bool stoker_block_close (StokerBlock *block, StokerError **error);

STOKER_API const char *stoker_block_dtype (const StokerBlock *block);
STOKER_API uint64_t stoker_block_nmemb (const StokerBlock *block);
STOKER_API uint64_t stoker_block_rows (const StokerBlock *block);
STOKER_API size_t stoker_block_file_count (const StokerBlock *block);

/* Appends data files of zeros. */
STOKER_API bool stoker_block_grow (StokerBlock *block, const uint64_t *file_rows, size_t file_count,
                                   StokerError **error);

/* @dtype is that of @data, or NULL for the block's own. @size is checked. */
STOKER_API bool stoker_block_read (StokerBlock *block, uint64_t first_row, uint64_t row_count,
                                   const char *dtype, void *data, uint64_t size, StokerError **error);
/* Keeps the checksums right, also where it overwrites. */
STOKER_API bool stoker_block_write (StokerBlock *block, uint64_t first_row, uint64_t row_count,
                                    const char *dtype, const void *data, uint64_t size, StokerError **error);

/* Fails with STOKER_ERROR_DAMAGED if a data file does not match its checksum. Upstream's library leaves wrong
 * checksums where it overwrites, so reads never check them. */
STOKER_API bool stoker_block_verify (StokerBlock *block, StokerError **error);

/* Attributes are in the order of their names. What these return is valid until an attribute is changed. */
typedef struct {
  const char *name;
  const char *dtype;
  uint64_t count;
  const void *data; /* as stored; a string is "<S1" or "<a1", without a terminator */
} StokerAttribute;

STOKER_API const StokerAttribute *stoker_block_attributes (const StokerBlock *block, size_t *count);
/* Casts the attribute to @dtype. It must have @count items. */
STOKER_API bool stoker_block_get_attribute (const StokerBlock *block, const char *name, const char *dtype,
                                            void *data, uint64_t count, StokerError **error);
/* A NULL @data removes it. Refuses what upstream could not read: no items, or white space in the name. */
STOKER_API bool stoker_block_set_attribute (StokerBlock *block, const char *name, const char *dtype,
                                            const void *data, uint64_t count, StokerError **error);

/* The paths of the blocks below @path, relative to it and sorted, in an array that ends in NULL. */
STOKER_API char **stoker_block_list (const char *path, StokerError **error);
STOKER_API void stoker_block_list_free (char **names);

#ifdef __cplusplus
}
#endif
