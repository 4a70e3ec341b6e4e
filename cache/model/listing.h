/* One directory's names and attributes, in the source's order, with a second order by name.
 *
 * Names and orders never change once sealed, so whoever holds a reference may read them. The rest of an
 * entry is guarded by the index's lock. */
#pragma once

#include "cache/model/attr.h"

typedef struct {
  StokerAttr attr;
  guint32 name;            /* offset into the listing's names */
  guint64 checked_at : 49; /* when the check that gave @attr began; 0 if none counts */
  guint64 klass : 4;       /* StokerClass */
  guint64 peers : 4;       /* how many bits the number of small files like it in the listing has */
  guint64 bare : 1;        /* only the inode number and the type are known */
  guint64 gone : 1;        /* a later check found no such name */
  guint64 followed : 1;    /* a link, shown as its target */
  guint64 is_cached : 1;   /* the share's client keeps the name for a while, and so may be wrong about it */
  guint64 from_client : 1; /* @attr may come from that client's cache */
  guint64 is_doubted : 1;  /* it has changed since its name was confirmed, as it would by being renamed */
  guint64 is_queued : 1;   /* a check of it is on its way */
} StokerEntry;

typedef struct {
  StokerAttr version; /* the directory's, from before it was read */
  guint32 count;
  guint32 subdirs;
  StokerEntry *entries;
  guint32 *by_name;
  char *names;
  gsize names_size;
  guint32 capacity;
  gsize names_capacity;
} StokerListing;

StokerListing *stoker_listing_new (const StokerAttr *version);
StokerListing *stoker_listing_ref (StokerListing *listing);
void stoker_listing_unref (StokerListing *listing);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerListing, stoker_listing_unref)

/* Returns a zeroed entry that is valid until the next call, or NULL past 2 GiB of names. */
StokerEntry *stoker_listing_add (StokerListing *listing, const char *name);
void stoker_listing_seal (StokerListing *listing);

static inline const char *
stoker_listing_name (const StokerListing *listing, guint32 position)
{
  return listing->names + listing->entries[position].name;
}

/* How many names sort before @name. */
guint32 stoker_listing_rank (const StokerListing *listing, const char *name);
StokerEntry *stoker_listing_find (const StokerListing *listing, const char *name);
