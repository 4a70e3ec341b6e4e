/* Reads from the source, and the checks that their bytes are of the file's version.
 *
 * Nothing that takes several calls is cached unless the source, asked after each, still has the version. A
 * waiting reader does not pay for that round trip: for it the open vouches, or a check that runs beside the
 * read.
 *
 * Any thread. Each call may block, and gives -ESTALE if the source has another version. */
#pragma once

#include "cache/fetch/files.h"

typedef struct {
  StokerSource *source;
  StokerStats *stats;
  StokerPool *checks; /* runs those that go beside a read */
} StokerValidator;

/* The buffer that a read of @size needs: a byte more where that is how growth would show. */
gsize stoker_validate_room (const StokerFile *file, gsize size);

/* For a reader that waits. Leaves the descriptor with the caller, for stoker_validate_after(), which must
 * pass before the bytes are cached. They never may be if it sets @is_racy. */
int stoker_validate_read (const StokerValidator *voucher, StokerFile *file, const StokerCall *call,
                          guint8 *buffer, gsize size, guint64 offset, StokerSourceFile **descriptor,
                          gboolean *is_racy);
int stoker_validate_after (const StokerValidator *voucher, StokerFile *file, const StokerCall *call,
                           StokerSourceFile *descriptor, gsize size);

/* For prefetch, which checks afterwards, unless the open will do. */
int stoker_validate_read_unchecked (const StokerValidator *voucher, StokerFile *file, const StokerCall *call,
                                    StokerSourceFile *descriptor, guint8 *buffer, gsize size, guint64 offset);
/* Waits out a short tick. Returns how long the version stays racy otherwise. */
gint64 stoker_validate_await_tick (StokerSourceFile *descriptor);
gboolean stoker_validate_open_will_do (const StokerFile *file, gsize size);
int stoker_validate_check (const StokerValidator *voucher, StokerFile *file, const StokerCall *call,
                           StokerSourceFile *descriptor);
