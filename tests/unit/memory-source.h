/* A source in memory, for unit tests. Its files are old enough never to be racy, and each change gives a new
 * version. Any thread. */
#pragma once

#include "cache/source/source.h"

typedef enum {
  MEMORY_STAT,
  MEMORY_LIST,
  MEMORY_OPEN,
  MEMORY_READ,
  MEMORY_VALIDATE,
  MEMORY_READLINK,
  MEMORY_CALL_KINDS
} MemoryCall;

/* It has only its root, is at /source, and is mounted at /mount. */
StokerSource *memory_source_new (void);

/* These make the directories above @path too. A write to a file that exists is an edit in place, which its
 * readers see. */
void memory_source_write (StokerSource *source, const char *path, const void *bytes, gsize size);
void memory_source_mkdir (StokerSource *source, const char *path);
void memory_source_symlink (StokerSource *source, const char *path, const char *target);
/* Removes all below @path too. A file that is open keeps its bytes. */
void memory_source_remove (StokerSource *source, const char *path);

guint memory_source_calls (StokerSource *source, MemoryCall kind);
guint64 memory_source_bytes_read (StokerSource *source);

/* Runs before each call, on its thread and with no lock held, so it may block or change the source. A
 * negative errno fails the call. */
typedef int (*MemoryHook) (StokerSource *source, MemoryCall kind, const char *path, void *data);
void memory_source_set_hook (StokerSource *source, MemoryHook hook, void *data);
