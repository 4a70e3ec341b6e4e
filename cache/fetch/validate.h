/* Checks that bytes from the source are of their file's version.
 *
 * Nothing that takes several calls is cached unless the source, asked after each, still has the version. One
 * such check speaks for every read of the open file that ended before it began. A waiting reader does not pay
 * for that round trip: it goes by the open, or by a check that runs beside the read.
 *
 * Any thread. Each call may block, and gives -ESTALE if the source has another version. */
#pragma once

#include "cache/fetch/files.h"

/* A check that began before a read does not speak for one that ends this much later. */
#define STOKER_CHECK_LIFE (100 * STOKER_MS)

/* A small file that is read in one call has no other chunks to be mixed with, so its open is check enough. A
 * write between the two gives what it would give a reader of the source. */
gboolean stoker_is_read_at_once (const StokerFile *file, gsize size);
/* The buffer that a read of @size needs: a byte more where that is how growth would show. */
gsize stoker_read_room (const StokerFile *file, gsize size);

/* Waits out a short tick of the source's clock. Returns how long the version stays racy otherwise. */
gint64 stoker_await_tick (const StokerSourceFile *opened);

/* Passes if a check that began after @since has. Until @patient_until, it waits for another thread to make
 * one. */
int stoker_validate (StokerFile *file, StokerSourceFile *opened, const StokerCall *call, gint64 since,
                     gint64 patient_until);

/* For a read that has just ended. It lets a check that is under way end first, so that on a fast link all the
 * reads of a round trip share the next. */
int stoker_validate_in_turn (StokerFile *file, StokerSourceFile *opened, const StokerCall *call);

/* stoker_validate() on another thread, with no patience. */
typedef struct StokerValidation StokerValidation;
/* Borrows its arguments until it is finished, which gives the verdict and frees it. */
StokerValidation *stoker_validation_start (StokerFile *file, StokerSourceFile *opened, const StokerCall *call,
                                           gint64 since);
int stoker_validation_finish (StokerValidation *validation);
