/* Timestamps tick, so a second write in the same tick leaves a version as it is. Until its tick is surely
 * over a version is racy, and bytes that are read of it must not be kept.
 *
 * The server's clock may be minutes off, so the end of a tick is counted on this machine's own, from when the
 * version was first seen. There is one table for the process. Any thread; no I/O. */
#pragma once

#include "cache/model/attr.h"
#include "lib/base/base.h"

/* The tick where times have fractions of a second: a kernel's longest jiffy. It is worth waiting out. */
#define STOKER_SHORT_TICK (10 * STOKER_MS)

/* Notes that the source has shown this version, and returns how much longer it is racy. */
gint64 stoker_racy_for (const StokerAttr *attr);
/* The same with both clocks given, in microseconds. */
gint64 stoker_racy_for_at (const StokerAttr *attr, gint64 now, gint64 wall_clock);

/* This node has just written the file. The last few are remembered, through renames too; it is a guess. */
void stoker_racy_note_own (const StokerAttr *attr);
gboolean stoker_racy_is_own (const StokerAttr *attr);
