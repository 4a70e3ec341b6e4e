/* Versions whose bytes are cached under another content ID.
 *
 * The daemon's own rename, link or chmod gives a file a new version with the same bytes, and what it uploads
 * is cached before its version is known. An alias that is forgotten costs a fetch and nothing else. There is
 * one table for the process. Any thread. */
#pragma once

#include "cache/model/attr.h"

/* From now on, stoker_attr_content (@version) is @content. Does nothing where another file can come to have
 * the same version: with whole seconds and no inode numbers, as when two saves use one temporary name. */
void stoker_alias_add (const StokerAttr *version, StokerContentId content);
/* This node has just written a new file, which the share's client may still have in its pages. Those can hide
 * what another node wrote at the same moment, as they would from any program here. So what is read from them
 * gets a content ID of its own, which is not stored and lasts until stoker_aliases_drop_written(). */
void stoker_alias_add_written (const StokerAttr *version);
void stoker_aliases_drop_written (void);

static inline gboolean
stoker_content_is_written (StokerContentId id)
{
  return id.seed == ~id.key;
}

/* @id, unless it has an alias. */
StokerContentId stoker_alias_resolve (StokerContentId id);

/* The stored form, of at most @largest bytes; NULL if nothing has changed since the last call. */
GBytes *stoker_aliases_serialize (gsize largest);
/* Ignores what is damaged, or of another format. */
void stoker_aliases_load (GBytes *bytes);
