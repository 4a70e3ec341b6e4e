/* A thread that makes one short request after another spends most of its time on two processors waking each
 * other. So one worker *escorts* it: that is the only reader, and runs on the caller's processor in the idle
 * class, where the scheduler takes that processor for free and leaves the caller on it.
 *
 * Any other work can starve the idle class, and a request may turn out to be slow. So a guard ends an escort
 * that has kept a request waiting for a millisecond or two, and escorts that do not pay are followed by ever
 * longer pauses. There are none in a process that could not leave the idle class again. */
#pragma once

#include <glib.h>
#include <linux/fuse.h>

/* The guard calls @find_reader when an escort has ended. Without this call there are no escorts. */
void stoker_escort_start (int device, void (*find_reader) (void));

/* The rest is for workers. */

/* Before the worker serves @request. It may stop being the escort, or become it if it @is_only_reader. */
void stoker_escort_take (const struct fuse_in_header *request, gboolean is_only_reader);
/* Before any thread replies. The caller then takes the processor, for as long as it likes. */
void stoker_escort_note_reply (void);
/* If so, no other has to read while this worker is busy. */
gboolean stoker_escort_is_me (void);
/* If so, a worker that has served a request reads again only if no other does. */
gboolean stoker_escort_is_wanted (void);
/* After the worker has served a request. This may wait for later ones, so it must still count as busy. */
void stoker_escort_follow (void);
