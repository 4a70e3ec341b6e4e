/* A volume's segment files, and the count of what they take. The caller does not hold the volume's lock,
 * unless the name says so. */
#pragma once

#include "cache/chunks/volume-private.h"

#include <sys/uio.h>

/* Left free for what the filesystem adds to a write or a hole, and for the catalog's journal. */
guint64 stoker_segments_slack (const StokerVolume *volume);
/* What the volume takes of its directory, with the writes under way and what it has yielded. */
guint64 stoker_segments_used_locked (const StokerVolume *volume);
/* The part of the share that cached data cannot have. */
guint64 stoker_segments_beside_data_locked (const StokerVolume *volume);
/* Call it after a change to the share, the overhead or what is yielded. */
void stoker_segments_update_capacity_locked (StokerVolume *volume);
/* Measures the catalog and the other small files anew. */
void stoker_segments_measure_overhead (StokerVolume *volume);

Segment *stoker_segment_add_locked (StokerVolume *volume, guint32 id, guint64 disk_bytes);

/* A reference to the segment's descriptor for reading, or NULL if it is not open. */
StokerDescriptor *stoker_segment_reader_locked (StokerVolume *volume, guint32 id);
/* Reads from @reader, or without one opens the segment and leaves it open. Returns the bytes read or a
 * negative errno, which is -ENOENT once the file has been deleted. */
gssize stoker_segment_read (StokerVolume *volume, guint32 id, StokerDescriptor *reader, guint8 *buffer,
                            gsize size, guint64 offset);
/* An open file takes room on the disk even after somebody has deleted it, so none stays open for long. */
void stoker_segments_close_readers (StokerVolume *volume);

/* A write to the end of a segment, of a whole number of blocks that are counted in writing_bytes. */
typedef struct {
  gsize size;
  Segment *segment;
  guint32 block;
  guint64 disk_bytes;
} SegmentAppend;

/* Chooses a segment and writes @parts, which it changes. Returns 0 or a negative errno. */
int stoker_segments_append (StokerVolume *volume, SegmentAppend *append, struct iovec *parts, guint count);
/* Lets others have the segment. The caller has placed the extents, if the append has @succeeded. */
void stoker_segments_end_append_locked (StokerVolume *volume, const SegmentAppend *append,
                                        gboolean succeeded);

/* Needs upkeep_lock. Deletes the segments that are empty. FALSE if some holes have to wait for a descriptor.
 */
gboolean stoker_segments_punch_holes (StokerVolume *volume);
