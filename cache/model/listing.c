#include "cache/model/listing.h"

#include "lib/base/base.h"
#include "lib/base/box.h"

G_STATIC_ASSERT (sizeof (StokerEntry) == 88);

StokerListing *
stoker_listing_new (const StokerAttr *version)
{
  StokerListing *listing = stoker_box_new (StokerListing);
  listing->version = *version;
  return listing;
}

StokerListing *
stoker_listing_ref (StokerListing *listing)
{
  return stoker_box_acquire (listing);
}

static void
clear (void *data)
{
  StokerListing *listing = data;
  g_free (listing->entries);
  g_free (listing->by_name);
  g_free (listing->names);
}

void
stoker_listing_unref (StokerListing *listing)
{
  stoker_box_release (listing, clear);
}

StokerEntry *
stoker_listing_add (StokerListing *listing, const char *name)
{
  gsize size = strlen (name) + 1;
  if (listing->names_size + size > G_MAXINT32)
    return NULL;
  if (listing->count == listing->capacity) {
    listing->capacity = MAX (listing->capacity * 2, 16);
    listing->entries = g_renew (StokerEntry, listing->entries, listing->capacity);
  }
  if (!listing->names || listing->names_size + size > listing->names_capacity) {
    listing->names_capacity = 2 * (listing->names_size + size);
    listing->names = g_realloc (listing->names, listing->names_capacity);
  }
  StokerEntry *entry = &listing->entries[listing->count++];
  *entry = (StokerEntry){ .name = listing->names_size };
  memcpy (listing->names + listing->names_size, name, size);
  listing->names_size += size;
  return entry;
}

static int
compare_names (const void *a, const void *b, void *listing)
{
  return strcmp (stoker_listing_name (listing, *(const guint32 *)a),
                 stoker_listing_name (listing, *(const guint32 *)b));
}

void
stoker_listing_seal (StokerListing *listing)
{
  listing->entries = g_renew (StokerEntry, listing->entries, listing->count);
  listing->names = g_realloc (listing->names, listing->names_size);
  listing->by_name = g_new (guint32, MAX (listing->count, 1));
  for (guint32 i = 0; i < listing->count; i++) {
    listing->by_name[i] = i;
    listing->subdirs += S_ISDIR (listing->entries[i].attr.mode);
  }
  qsort_r (listing->by_name, listing->count, sizeof (guint32), compare_names, listing);
}

guint32
stoker_listing_rank (const StokerListing *listing, const char *name)
{
  guint32 low = 0, high = listing->count;
  while (low < high) {
    guint32 middle = low + (high - low) / 2;
    if (strcmp (stoker_listing_name (listing, listing->by_name[middle]), name) < 0)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

StokerEntry *
stoker_listing_find (const StokerListing *listing, const char *name)
{
  guint32 rank = stoker_listing_rank (listing, name);
  if (rank == listing->count || !g_str_equal (stoker_listing_name (listing, listing->by_name[rank]), name))
    return NULL;
  return &listing->entries[listing->by_name[rank]];
}
