/* The table is also a log in a region: claims end to end, of which the last for a path and holder counts. */
#include "daemon/writes/joined/heard.h"

#include "daemon/state/region.h"
#include "daemon/writes/joined/revoke.h"
#include "daemon/writes/overlay/round.h"
#include "lib/base/hash.h"
#include "lib/base/path.h"
#include "lib/base/text.h"

#define FORMAT 1
#define TICK (50 * STOKER_MS)
#define LONG_WAIT (10 * STOKER_SECOND)

typedef struct {
  atomic_ullong span; /* of the log: its start in the high half, and its end in the low */
  guint64 is_bound;
} Head;

typedef struct Entry {
  struct Entry *next; /* another holder's, for the same path, that was heard earlier */
  gint64 heard_at;
  StokerClaim *claim;
} Entry;

struct StokerHeard {
  StokerVfs *vfs;
  atomic_uint count;
  pthread_mutex_t lock; /* guards the rest */
  pthread_cond_t changed;
  GHashTable *dirs;    /* a directory's path -> (name -> Entry) */
  GHashTable *linked;  /* the entries that have an inode */
  GHashTable *serials; /* holder -> that of its latest message */
  StokerRegion region;
  gsize live_size; /* of the claims in the table */
  guint pinned;    /* how many of them are */
  gint64 warned_at;
};

/* The table */

static Entry *
first_locked (StokerHeard *heard, const char *path)
{
  g_autofree char *dir = stoker_path_parent (path);
  GHashTable *names = g_hash_table_lookup (heard->dirs, dir);
  return names ? g_hash_table_lookup (names, stoker_path_name (path)) : NULL;
}

static Entry *
find_locked (StokerHeard *heard, const StokerClaim *like)
{
  Entry *entry = first_locked (heard, like->path);
  while (entry && entry->claim->holder != like->holder)
    entry = entry->next;
  return entry;
}

static void
put_locked (StokerHeard *heard, const StokerClaim *claim)
{
  g_autofree char *dir = stoker_path_parent (claim->path);
  GHashTable *names = g_hash_table_lookup (heard->dirs, dir);
  if (!names)
    g_hash_table_insert (heard->dirs, g_strdup (dir),
                         names = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, NULL));
  Entry *first = g_hash_table_lookup (names, stoker_path_name (claim->path)), **link = &first;
  while (*link && (*link)->claim->holder != claim->holder)
    link = &(*link)->next;
  g_autofree Entry *old = *link;
  if (claim->kind != STOKER_CLAIM_ENDED)
    heard->count++; /* first, as it is read without the lock */
  if (old) {
    *link = old->next;
    heard->count--;
    heard->live_size -= old->claim->size;
    heard->pinned -= !!(old->claim->flags & STOKER_CLAIM_PINNED);
    g_hash_table_remove (heard->linked, old);
    g_free (old->claim);
  }
  if (claim->kind != STOKER_CLAIM_ENDED) {
    first = g_memdup2 (&(Entry){ first, stoker_now (), g_memdup2 (claim, claim->size) }, sizeof (Entry));
    heard->live_size += claim->size;
    heard->pinned += !!(claim->flags & STOKER_CLAIM_PINNED);
    if (claim->inode)
      g_hash_table_add (heard->linked, first);
  }
  if (first)
    g_hash_table_insert (names, g_strdup (stoker_path_name (claim->path)), first);
  else
    g_hash_table_remove (names, stoker_path_name (claim->path));
  if (!g_hash_table_size (names))
    g_hash_table_remove (heard->dirs, dir);
}

static void
add_chain (GPtrArray *entries, Entry *entry)
{
  for (; entry; entry = entry->next)
    g_ptr_array_add (entries, entry);
}

static void
add_names (GPtrArray *entries, GHashTable *names)
{
  g_autoptr (GList) chains = names ? g_hash_table_get_values (names) : NULL;
  for (const GList *link = chains; link; link = link->next)
    add_chain (entries, link->data);
}

static GPtrArray *
all_locked (StokerHeard *heard)
{
  GPtrArray *entries = g_ptr_array_new ();
  g_autoptr (GList) dirs = g_hash_table_get_values (heard->dirs);
  for (const GList *link = dirs; link; link = link->next)
    add_names (entries, link->data);
  return entries;
}

/* The log */

static Head *
head_of (StokerHeard *heard)
{
  return (Head *)heard->region.bytes;
}

/* Call once @news is in the table. A log that is mostly void is replaced by the table, beside it. */
static void
log_locked (StokerHeard *heard, const GByteArray *news)
{
  guint64 start = head_of (heard)->span >> 32, end = (guint32)head_of (heard)->span;
  g_autoptr (GByteArray) table = NULL;
  if (end - start + news->len > 4 * heard->live_size) {
    g_autoptr (GPtrArray) entries = all_locked (heard);
    news = table = g_byte_array_new ();
    for (guint i = entries->len; i-- > 0;) {
      const StokerClaim *claim = ((const Entry *)entries->pdata[i])->claim;
      stoker_claim_append (table, claim, claim->path);
    }
    start = end = table->len <= start ? 0 : end;
  }
  stoker_region_reserve (&heard->region, sizeof (Head) + end + news->len);
  if (news->len)
    memcpy (heard->region.bytes + sizeof (Head) + end, news->data, news->len);
  head_of (heard)->span = start << 32 | (end + news->len);
}

StokerHeard *
stoker_heard_new (StokerVfs *vfs)
{
  StokerHeard *heard = g_new (StokerHeard, 1);
  *heard = (StokerHeard){
    .vfs = vfs,
    .dirs = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, (GDestroyNotify)g_hash_table_unref),
    .linked = g_hash_table_new (NULL, NULL),
    .serials = g_hash_table_new (NULL, NULL),
  };
  stoker_region_open (&heard->region, "claims", FORMAT);
  gsize at = head_of (heard)->span >> 32, end = (guint32)head_of (heard)->span;
  for (const StokerClaim *claim; (claim = stoker_claim_next (heard->region.bytes + sizeof (Head), end, &at));)
    put_locked (heard, claim);
  return heard;
}

gboolean
stoker_heard_any (StokerHeard *heard)
{
  return heard->count > 0;
}

void
stoker_heard_set_bound (StokerHeard *heard, gboolean is_bound)
{
  STOKER_LOCK_GUARD (&heard->lock);
  head_of (heard)->is_bound = is_bound;
}

gboolean
stoker_heard_was_bound (StokerHeard *heard)
{
  STOKER_LOCK_GUARD (&heard->lock);
  return head_of (heard)->is_bound != 0;
}

/* News */

static StokerClaim *
append_end (GByteArray *ends, const StokerClaim *claim)
{
  guint at = ends->len;
  stoker_claim_append (ends, claim, claim->path);
  StokerClaim *end = (StokerClaim *)(ends->data + at);
  end->kind = STOKER_CLAIM_ENDED;
  return end;
}

/* The claims hold until the caches have nothing older than the landing. Each ends unless it is by then of a
 * later message. */
static void
end_claims (StokerHeard *heard, const GByteArray *ends)
{
  g_autoptr (GByteArray) ended = g_byte_array_new ();
  gsize at = 0;
  stoker_revoke (heard->vfs, ends);
  STOKER_LOCK_GUARD (&heard->lock);
  for (const StokerClaim *end; (end = stoker_claim_next (ends->data, ends->len, &at));) {
    const Entry *entry = find_locked (heard, end);
    if (entry && entry->claim->serial <= end->serial)
      put_locked (heard, append_end (ended, end));
  }
  log_locked (heard, ended);
  pthread_cond_broadcast (&heard->changed);
}

void
stoker_heard_take (StokerHeard *heard, guint64 holder, gint64 serial, gint64 voids_before,
                   const guint8 *claims, gsize size)
{
  g_autoptr (GByteArray) staked = g_byte_array_new (), ends = g_byte_array_new ();
  {
    STOKER_LOCK_GUARD (&heard->lock);
    if ((gint64)GPOINTER_TO_SIZE (g_hash_table_lookup (heard->serials, GSIZE_TO_POINTER (holder))) > serial)
      return;
    g_hash_table_insert (heard->serials, GSIZE_TO_POINTER (holder), GSIZE_TO_POINTER (serial));
    gsize at = 0;
    for (const StokerClaim *told; (told = stoker_claim_next (claims, size, &at));) {
      g_autofree StokerClaim *claim = g_memdup2 (told, told->size);
      claim->holder = holder;
      claim->serial = serial;
      if (claim->kind == STOKER_CLAIM_ENDED) {
        const Entry *entry = find_locked (heard, claim);
        append_end (ends, entry ? entry->claim : claim);
        continue;
      }
      stoker_revoke_in_index (heard->vfs,
                              claim->path); /* before anybody goes on after a step that has landed */
      put_locked (heard, claim);
      stoker_claim_append (staked, claim, claim->path);
    }
    log_locked (heard, staked);
    g_autoptr (GPtrArray) entries = voids_before ? all_locked (heard) : g_ptr_array_new ();
    for (guint i = 0; i < entries->len; i++) {
      const StokerClaim *claim = ((const Entry *)entries->pdata[i])->claim;
      if (claim->holder == holder && claim->serial < voids_before)
        append_end (ends, claim);
    }
  }
  stoker_revoke (heard->vfs, staked);
  end_claims (heard, ends);
}

void
stoker_heard_end (StokerHeard *heard, const guint64 *holders, gsize count, gboolean among, gint64 before)
{
  g_autoptr (GByteArray) ends = g_byte_array_new ();
  g_autoptr (GHashTable) named = g_hash_table_new (NULL, NULL);
  for (gsize i = 0; i < count; i++)
    g_hash_table_add (named, GSIZE_TO_POINTER (holders[i]));
  {
    STOKER_LOCK_GUARD (&heard->lock);
    g_autoptr (GPtrArray) entries = all_locked (heard);
    for (guint i = 0; i < entries->len; i++) {
      const Entry *entry = entries->pdata[i];
      if (entry->heard_at < before
          && g_hash_table_contains (named, GSIZE_TO_POINTER (entry->claim->holder)) == among)
        append_end (ends, entry->claim);
    }
  }
  end_claims (heard, ends);
}

/* Questions */

static void
add_above_locked (StokerHeard *heard, GPtrArray *entries, const char *path)
{
  for (const char *slash = path; (slash = strchr (slash, '/')); slash++) {
    g_autofree char *above = g_strndup (path, slash - path);
    add_chain (entries, first_locked (heard, above));
  }
}

gboolean
stoker_heard_find (StokerHeard *heard, const char *path, StokerClaim *claim)
{
  g_autoptr (GPtrArray) above = g_ptr_array_new ();
  STOKER_LOCK_GUARD (&heard->lock);
  add_above_locked (heard, above, path);
  const Entry *entry = first_locked (heard, path);
  if (above->len)
    *claim = (StokerClaim){ .kind = STOKER_CLAIM_OTHER };
  else if (entry)
    *claim = *entry->claim;
  return above->len || entry;
}

void
stoker_heard_list (StokerHeard *heard, const char *dir, GArray *names)
{
  STOKER_LOCK_GUARD (&heard->lock);
  GHashTable *claimed = g_hash_table_lookup (heard->dirs, dir);
  g_autoptr (GList) entries = claimed ? g_hash_table_get_values (claimed) : NULL;
  for (const GList *link = entries; link; link = link->next) {
    const StokerClaim *claim = ((const Entry *)link->data)->claim;
    StokerOverlayName name = { g_strdup (stoker_path_name (claim->path)),
                               stoker_hash (claim->path, strlen (claim->path), 0),
                               claim->kind == STOKER_CLAIM_ABSENT ? 0 : claim->attr.mode & S_IFMT };
    g_array_append_val (names, name);
  }
}

static GByteArray *
copy_claims (StokerHeard *heard, StokerUse use)
{
  g_autoptr (GPtrArray) entries = g_ptr_array_new ();
  GByteArray *claims = g_byte_array_new ();
  STOKER_LOCK_GUARD (&heard->lock);
  if (use.path) {
    add_above_locked (heard, entries, use.path);
    add_chain (entries, first_locked (heard, use.path));
    add_names (entries, use.with_names ? g_hash_table_lookup (heard->dirs, use.path) : NULL);
  }
  g_autoptr (GList) linked = use.inode ? g_hash_table_get_keys (heard->linked) : NULL;
  for (const GList *link = linked; link; link = link->next) {
    guint64 inode = ((const Entry *)link->data)->claim->inode;
    if (inode == use.inode || inode == STOKER_ANY_INODE)
      g_ptr_array_add (entries, link->data);
  }
  for (guint i = 0; i < entries->len; i++) {
    const StokerClaim *claim = ((const Entry *)entries->pdata[i])->claim;
    stoker_claim_append (claims, claim, claim->path);
  }
  return claims;
}

/* Later steps on the path are not waited for, or one that is written again and again could never be read.
 * Sets @unhindered_at unless an open file stands in the way. */
static gboolean
has_landed (StokerHeard *heard, const StokerClaim *claim, gint64 began, gint64 *unhindered_at)
{
  gboolean is_pinned_here = stoker_claims_are_pinned (stoker_overlay_of (heard->vfs));
  STOKER_LOCK_GUARD (&heard->lock);
  const Entry *entry = find_locked (heard, claim);
  if (!entry || entry->claim->landed >= claim->last)
    return TRUE;
  if (!is_pinned_here && !heard->pinned && !(entry->claim->flags & STOKER_CLAIM_HELD))
    *unhindered_at = stoker_now ();
  if (stoker_now () - began > LONG_WAIT && stoker_now () - heard->warned_at > 6 * LONG_WAIT) {
    g_autofree char *path = stoker_text_printable (claim->path);
    heard->warned_at = stoker_now ();
    g_message ("another node has not flushed %s, so a use of it waits for `stoker-mpi flush`", path);
  }
  stoker_wait_until (&heard->changed, &heard->lock, stoker_now () + TICK);
  return FALSE;
}

int
stoker_heard_await (StokerHeard *heard, StokerRequest *request, const StokerCall *call, StokerUse use)
{
  g_autoptr (GByteArray) claims = copy_claims (heard, use);
  if (!claims->len || !request)
    return 0;
  if (!call) {
    request->extra_time = STOKER_FOREVER; /* the round has its own limits */
    request->waits_for_others = TRUE;
    return -EAGAIN;
  }
  gint64 began = stoker_now (), unhindered_at = began;
  gboolean is_stuck = FALSE; /* whoever has that file open may be waiting for this caller */
  gsize at = 0;
  const StokerClaim *claim = stoker_claim_next (claims->data, claims->len, &at);
  stoker_round_count_waiters (heard->vfs, 1);
  while (claim && !is_stuck && !stoker_request_is_given_up (request)) {
    gint64 now = stoker_now ();
    if (has_landed (heard, claim, began, &unhindered_at))
      claim = stoker_claim_next (claims->data, claims->len, &at);
    else
      is_stuck = now - unhindered_at > heard->vfs->options->drain_timeout;
  }
  stoker_round_count_waiters (heard->vfs, -1);
  if (is_stuck) {
    g_autofree char *path = stoker_text_printable (claim->path);
    g_warning ("a use of %s has failed: it cannot land while a file that was closed or renamed is still open",
               path);
  }
  return claim ? -EIO : 1;
}
