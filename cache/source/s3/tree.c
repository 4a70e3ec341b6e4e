/* Keys as a tree of names. */
#include "cache/source/s3/s3-private.h"

#include "lib/base/hash.h"
#include "lib/base/path.h"

#define KEYS_FOR_A_LOOKUP 8
#define MOST_NAMES 50000000 /* in one directory, which take about 10 GB */
#define PAGES_FOR_A_RUN 2
#define MOST_SKIPPED (1 << 20) /* that are told apart, and so counted */
#define SKIPPED_TO_LOG 10

/* Pages */

/* The caller fills in the first three. */
typedef struct {
  StokerBucket *bucket;
  const StokerCall *call;
  StokerS3Query query;
  StokerS3Page *page;
  guint pages;
  guint64 landmark; /* the hash of an earlier token */
  int error;
} Pager;

static void
clear_pager (Pager *pager)
{
  g_clear_pointer (&pager->page, stoker_s3_page_free);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Pager, clear_pager)

/* FALSE after the last page, or an error. Any page may be empty. */
static gboolean
next_page (Pager *pager)
{
  if (pager->page && !pager->page->token)
    return FALSE;
  g_autoptr (StokerS3Page) last = g_steal_pointer (&pager->page);
  StokerS3Client *client = stoker_bucket_client (pager->bucket, pager->call);
  GError *error = NULL;
  StokerS3Query query = pager->query;
  query.token = last ? last->token : NULL;
  /* The time allowed is for an answer, and a long listing takes many. */
  StokerCall call =
      last && pager->call->deadline ? stoker_source_call (&pager->bucket->source, NULL) : *pager->call;
  pager->error = client ? stoker_s3_list (client, &call, &query, &pager->page, &error) : -EIO;
  stoker_bucket_conclude (pager->bucket, pager->error, error);
  pager->pages++;
  /* Tokens that go round in a circle would be paid for without end. */
  const char *token = pager->error ? NULL : pager->page->token;
  guint64 hash = token ? stoker_hash (token, strlen (token), 0) : 0;
  if (token && hash == pager->landmark) {
    stoker_source_note_error (&pager->bucket->source, "the server's listing repeats itself");
    pager->error = -EIO;
  }
  if ((pager->pages & (pager->pages - 1)) == 0)
    pager->landmark = hash;
  return pager->error == 0;
}

static const StokerS3Item *
item_at (const StokerS3Page *page, guint i)
{
  return &g_array_index (page->items, StokerS3Item, i);
}

/* What the keys in the directory @path start with; NULL if none can. */
static char *
prefix_of (const StokerBucket *bucket, const char *path)
{
  g_autofree char *dir = g_strconcat (path, *path ? "/" : "", NULL);
  return stoker_bucket_key (bucket, dir);
}

/* Skipped keys */

/* @variant tells apart those that have the same @path. */
static void
skip (StokerBucket *bucket, const char *path, guint variant, const char *why)
{
  guint count = 0;
  {
    STOKER_LOCK_GUARD (&bucket->lock);
    if (g_hash_table_size (bucket->skipped) < MOST_SKIPPED
        && g_hash_table_add (bucket->skipped, GSIZE_TO_POINTER (stoker_hash (path, strlen (path), variant))))
      count = g_hash_table_size (bucket->skipped);
  }
  if (count && count <= SKIPPED_TO_LOG)
    g_warning ("%s/%s: skipped, because %s", bucket->source.places.source, path, why);
}

static void
skip_those_with_nul (StokerBucket *bucket, const char *dir, guint count)
{
  for (guint i = 1; i <= count; i++)
    skip (bucket, dir, i, "a key below it holds a NUL");
}

/* Directories */

typedef struct {
  char *name;
  StokerAttr attr;
} Child;

/* One whose keys are still coming. */
typedef struct {
  char *path;
  GArray *children;
} Draft;

static void
clear_child (void *child)
{
  g_free (((Child *)child)->name);
}

static Draft *
new_draft (char *path)
{
  Draft *draft = g_new (Draft, 1);
  *draft = (Draft){ path, g_array_new (FALSE, FALSE, sizeof (Child)) };
  g_array_set_clear_func (draft->children, clear_child);
  return draft;
}

static void
free_draft (Draft *draft)
{
  g_array_unref (draft->children);
  g_free (draft->path);
  g_free (draft);
}

G_DEFINE_AUTOPTR_CLEANUP_FUNC (Draft, free_draft)

/* Adds the first name of @rest, the end of a key: a directory if a slash follows it, and otherwise @object.
 * Returns its path, or NULL if there is no valid name. A key that ends here only marks the directory. */
static char *
add_child (StokerBucket *bucket, Draft *draft, const char *rest, const StokerS3Object *object)
{
  if (!*rest)
    return NULL;
  gsize length = strcspn (rest, "/");
  g_autofree char *name = g_strndup (rest, length);
  g_autofree char *path = g_strconcat (draft->path, *draft->path ? "/" : "", name, NULL);
  if (!length || length > NAME_MAX || g_str_equal (name, ".") || g_str_equal (name, "..")
      || !g_utf8_validate (name, -1, NULL)) {
    skip (bucket, path, 0, "it is no valid path");
    return NULL;
  }
  Child child = { g_steal_pointer (&name), stoker_bucket_attr (bucket, path, rest[length] ? NULL : object) };
  g_array_append_val (draft->children, child);
  return g_steal_pointer (&path);
}

static int
compare_children (const void *left, const void *right)
{
  const Child *a = left, *b = right;
  int order = strcmp (a->name, b->name);
  return order ? order : S_ISDIR (b->attr.mode) - S_ISDIR (a->attr.mode);
}

/* NULL if it has too many names. */
static StokerListing *
finish_draft (StokerBucket *bucket, Draft *draft)
{
  StokerAttr version = stoker_bucket_attr (bucket, draft->path, NULL);
  g_autoptr (StokerListing) listing = stoker_listing_new (&version);
  g_array_sort (draft->children, compare_children);
  const Child *shown = NULL;
  for (guint i = 0; i < draft->children->len; i++) {
    const Child *child = &g_array_index (draft->children, Child, i);
    if (!shown || !g_str_equal (shown->name, child->name)) {
      StokerEntry *entry = stoker_listing_add (listing, child->name);
      if (!entry)
        return NULL;
      entry->attr = child->attr;
      shown = child;
    } else if (S_ISDIR (shown->attr.mode) && S_ISREG (child->attr.mode)) {
      g_autofree char *path = stoker_path_join (draft->path, child->name);
      skip (bucket, path, 0, "a directory has its name");
    }
  }
  stoker_listing_seal (listing);
  return g_steal_pointer (&listing);
}

int
stoker_bucket_list (StokerSource *source, const StokerCall *call, const char *path, gboolean asks_server,
                    StokerListing **listing)
{
  StokerBucket *bucket = stoker_bucket (source);
  g_autofree char *prefix = prefix_of (bucket, path);
  g_autoptr (Draft) draft = new_draft (g_strdup (path));
  g_auto (Pager) pager = { bucket, call, .query = { .prefix = prefix, .delimiter = "/" } };
  guint with_nul = 0;
  gboolean exists = !*path;
  while (prefix && next_page (&pager)) {
    const StokerS3Page *page = pager.page;
    for (guint i = 0; i < page->items->len + page->prefixes->len; i++) {
      const StokerS3Item *item = i < page->items->len ? item_at (page, i) : NULL;
      const char *key = item ? item->key : page->prefixes->pdata[i - page->items->len];
      if (!g_str_has_prefix (key, prefix))
        continue;
      g_free (add_child (bucket, draft, key + strlen (prefix), item ? &item->object : NULL));
      exists = TRUE;
    }
    with_nul += page->with_nul;
    if (draft->children->len > MOST_NAMES)
      return -EOVERFLOW;
  }
  if (pager.error || !(exists || with_nul))
    return pager.error ? pager.error : -ENOENT;
  skip_those_with_nul (bucket, path, with_nul);
  *listing = finish_draft (bucket, draft);
  return *listing ? 0 : -EOVERFLOW;
}

/* Runs */

/* Finishes the drafts, of which the deepest is last, that @path is not in. The first stays. */
static void
leave_directories (StokerBucket *bucket, GPtrArray *drafts, const char *path, GHashTable *listings)
{
  while (drafts->len > 1) {
    Draft *draft = drafts->pdata[drafts->len - 1];
    if (g_str_has_prefix (path, draft->path) && path[strlen (draft->path)] == '/')
      return;
    StokerListing *listing = finish_draft (bucket, draft);
    if (listing)
      g_hash_table_insert (listings, g_strdup (draft->path), listing);
    g_ptr_array_remove_index (drafts, drafts->len - 1);
  }
}

static void
enter_directories (StokerBucket *bucket, GPtrArray *drafts, const char *path, const StokerS3Object *object)
{
  for (;;) {
    Draft *draft = drafts->pdata[drafts->len - 1];
    const char *rest = path + strlen (draft->path) + (*draft->path != '\0');
    g_autofree char *child = add_child (bucket, draft, rest, object);
    if (!child || !strchr (rest, '/'))
      return;
    g_ptr_array_add (drafts, new_draft (g_steal_pointer (&child)));
  }
}

/* A directory is complete once a key beyond it has come, so all hangs on their order. */
int
stoker_bucket_list_run (StokerSource *source, const StokerCall *call, const StokerSiblings *run,
                        GHashTable *listings)
{
  StokerBucket *bucket = stoker_bucket (source);
  g_autofree char *prefix = prefix_of (bucket, run->parent);
  if (!prefix || bucket->is_unordered)
    return -EOPNOTSUPP;
  g_autofree char *first = g_strconcat (prefix, run->first, NULL);
  g_autofree char *end = g_strconcat (prefix, run->last, "0", NULL); /* the character after the slash */
  g_autoptr (GString) previous = g_string_new (first);
  g_autoptr (GPtrArray) drafts = g_ptr_array_new_with_free_func ((GDestroyNotify)free_draft);
  g_ptr_array_add (drafts, new_draft (g_strdup (run->parent)));

  g_auto (Pager) pager = { bucket, call, .query = { .prefix = prefix, .start_after = first } };
  int keys = 0;
  while (pager.pages < PAGES_FOR_A_RUN && strcmp (previous->str, end) < 0 && next_page (&pager)) {
    if (pager.page->with_nul) /* only a listing of its own directory can say where that is */
      return -EOPNOTSUPP;
    for (guint i = 0; i < pager.page->items->len; i++) {
      const StokerS3Item *item = item_at (pager.page, i);
      if (!g_str_has_prefix (item->key, prefix) || strcmp (item->key, previous->str) <= 0) {
        bucket->is_unordered = TRUE;
        return -EOPNOTSUPP;
      }
      const char *path = item->key + strlen (bucket->prefix);
      g_string_assign (previous, item->key);
      leave_directories (bucket, drafts, path, listings);
      enter_directories (bucket, drafts, path, &item->object);
      keys++;
    }
  }
  if (pager.error)
    return pager.error;
  if (pager.page && !pager.page->token)
    leave_directories (bucket, drafts, "", listings);
  return keys;
}

/* Lookups */

static int
has_keys_below (StokerBucket *bucket, const StokerCall *call, const char *prefix)
{
  g_auto (Pager) pager = { bucket, call, .query = { .prefix = prefix, .delimiter = "/", .max_keys = 2 } };
  while (next_page (&pager))
    if (pager.page->items->len || pager.page->prefixes->len || pager.page->with_nul)
      return TRUE;
  return pager.error;
}

/* The keys that start with a name show both an object and a directory of that name, in one request. The
 * object comes first; the directory, after names such as "name.txt". */
int
stoker_bucket_stat (StokerSource *source, const StokerCall *call, const char *path, StokerAsk ask,
                    StokerEntry *entry)
{
  StokerBucket *bucket = stoker_bucket (source);
  entry->attr = stoker_bucket_attr (bucket, path, NULL);
  if (!*path)
    return 0;
  if (strlen (stoker_path_name (path)) > NAME_MAX)
    return -ENAMETOOLONG;
  g_autofree char *key = stoker_bucket_key (bucket, path);
  g_autofree char *below = prefix_of (bucket, path);
  g_auto (Pager) pager = { bucket, call,
                           .query = { .prefix = key, .delimiter = "/", .max_keys = KEYS_FOR_A_LOOKUP } };
  while (key && next_page (&pager) && !pager.page->items->len && !pager.page->prefixes->len)
    continue;
  /* A policy may allow only the prefixes that are in some directories. */
  if (below && pager.error == -EACCES && has_keys_below (bucket, call, below) > 0)
    return 0;
  if (!key || pager.error)
    return key ? pager.error : -ENOENT;

  const StokerS3Page *page = pager.page;
  const StokerS3Object *object = NULL;
  gboolean may_come_later = below && page->token;
  for (guint i = 0; i < page->items->len + page->prefixes->len; i++) {
    const char *each =
        i < page->items->len ? item_at (page, i)->key : page->prefixes->pdata[i - page->items->len];
    if (below && g_str_equal (each, below))
      return 0;
    if (i < page->items->len && g_str_equal (each, key))
      object = &item_at (page, i)->object;
    may_come_later = may_come_later && strcmp (each, below) < 0;
  }
  int is_directory = may_come_later ? has_keys_below (bucket, call, below) : FALSE;
  if (is_directory || !object)
    return is_directory ? MIN (is_directory, 0) : -ENOENT;
  entry->attr = stoker_bucket_attr (bucket, path, object);
  return 0;
}
