#include "daemon/writes/journal/versions.h"

gboolean
stoker_is_same_time (StokerTime seen, StokerTime known)
{
  static const long ticks[] = { 1, 100, 1000, 1000000, 1000000000 };
  struct timespec a = stoker_time_unpack (seen), b = stoker_time_unpack (known);
  for (gsize i = 0; a.tv_sec == b.tv_sec && i < G_N_ELEMENTS (ticks); i++)
    if (a.tv_nsec == b.tv_nsec - b.tv_nsec % ticks[i])
      return TRUE;
  return FALSE;
}

/* The device is left out, since it may change with each mount. */
gboolean
stoker_may_be_same_file (const StokerAttr *seen, const StokerAttr *known)
{
  return !((seen->mode ^ known->mode) & S_IFMT) && (!stoker_number_counts (seen) || seen->ino == known->ino);
}

/* A FUSE client may show the time that it was given, until it next hears what its server has stored. */
gboolean
stoker_is_unchanged (const StokerAttr *seen, const StokerAttr *known)
{
  if (!stoker_may_be_same_file (seen, known) || S_ISDIR (seen->mode))
    return stoker_may_be_same_file (seen, known);
  return seen->size == known->size
         && (stoker_number_counts (seen) ? seen->mtime == known->mtime
                                         : stoker_is_same_time (seen->mtime, known->mtime));
}
