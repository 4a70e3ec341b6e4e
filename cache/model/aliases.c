/* Stored as a header and then the aliases, in the machine's byte order. */
#include "cache/model/aliases.h"

#include "lib/base/base.h"
#include "lib/base/hash.h"

#define FORMAT 1
#define GENERATION_SIZE 100000

typedef struct {
  StokerContentId version, content;
} Alias;

typedef struct {
  guint64 format, checksum;
} Header;

static atomic_bool any;
static pthread_mutex_t lock; /* innermost; guards the rest */
/* When the young table is full it becomes the old one, and an old alias that is used becomes young again. */
static GHashTable *young, *old;
static gboolean changed;

static guint
hash_alias (const void *alias)
{
  return (guint)((const Alias *)alias)->version.key;
}

static gboolean
equal_aliases (const void *a, const void *b)
{
  return stoker_content_equal (((const Alias *)a)->version, ((const Alias *)b)->version);
}

static void
add_locked (Alias alias)
{
  if (!young || g_hash_table_size (young) >= GENERATION_SIZE) {
    g_clear_pointer (&old, g_hash_table_unref);
    old = young;
    young = g_hash_table_new_full (hash_alias, equal_aliases, g_free, NULL);
  }
  if (old)
    g_hash_table_remove (old, &alias);
  g_hash_table_add (young, g_memdup2 (&alias, sizeof alias));
  any = TRUE;
}

void
stoker_alias_add (const StokerAttr *version, StokerContentId content)
{
  Alias alias = { stoker_attr_own_content (version), content };
  gboolean may_recur = version->place && !stoker_time_unpack (version->ctime).tv_nsec;
  if (may_recur || stoker_content_equal (stoker_alias_resolve (alias.version), content))
    return;
  STOKER_LOCK_GUARD (&lock);
  add_locked (alias);
  changed |= !stoker_content_is_written (content);
}

void
stoker_alias_add_written (const StokerAttr *version)
{
  guint64 key = stoker_hash_pair (stoker_attr_own_content (version).key, g_get_real_time ());
  /* The clients that renumber inodes are not known to keep written pages. */
  if (version->size && !version->place)
    stoker_alias_add (version, (StokerContentId){ key, ~key });
}

static gboolean
is_written (void *alias, void *value, void *data)
{
  return stoker_content_is_written (((const Alias *)alias)->content);
}

void
stoker_aliases_drop_written (void)
{
  STOKER_LOCK_GUARD (&lock);
  if (young)
    g_hash_table_foreach_remove (young, is_written, NULL);
  if (old)
    g_hash_table_foreach_remove (old, is_written, NULL);
}

StokerContentId
stoker_alias_resolve (StokerContentId id)
{
  if (!any)
    return id;
  Alias wanted = { id, id };
  STOKER_LOCK_GUARD (&lock);
  const Alias *alias = g_hash_table_lookup (young, &wanted);
  if (alias)
    return alias->content;
  alias = old ? g_hash_table_lookup (old, &wanted) : NULL;
  if (alias) {
    wanted = *alias;
    add_locked (wanted);
  }
  return wanted.content;
}

static void
append_table (GByteArray *out, GHashTable *table, gsize largest)
{
  GHashTableIter iter;
  void *alias = NULL;
  if (!table)
    return;
  g_hash_table_iter_init (&iter, table);
  while (out->len + sizeof (Alias) <= largest && g_hash_table_iter_next (&iter, &alias, NULL))
    if (!is_written (alias, NULL, NULL))
      g_byte_array_append (out, alias, sizeof (Alias));
}

GBytes *
stoker_aliases_serialize (gsize largest)
{
  Header header = { .format = FORMAT };
  g_autoptr (GByteArray) out = g_byte_array_set_size (g_byte_array_new (), sizeof header);
  {
    STOKER_LOCK_GUARD (&lock);
    if (!changed)
      return NULL;
    changed = FALSE;
    append_table (out, young, largest);
    append_table (out, old, largest);
  }
  header.checksum = stoker_hash (out->data + sizeof header, out->len - sizeof header, FORMAT);
  memcpy (out->data, &header, sizeof header);
  return g_byte_array_free_to_bytes (g_steal_pointer (&out));
}

void
stoker_aliases_load (GBytes *bytes)
{
  gsize size = 0;
  const guint8 *data = g_bytes_get_data (bytes, &size);
  Header header;
  if (size < sizeof header)
    return;
  memcpy (&header, data, sizeof header);
  if (header.format != FORMAT
      || header.checksum != stoker_hash (data + sizeof header, size - sizeof header, FORMAT))
    return;

  STOKER_LOCK_GUARD (&lock);
  for (gsize at = sizeof header; at + sizeof (Alias) <= size; at += sizeof (Alias)) {
    Alias alias;
    memcpy (&alias, data + at, sizeof alias);
    add_locked (alias);
  }
}
