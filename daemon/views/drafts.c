#include "daemon/views/drafts.h"

#include "daemon/views/legacy.h"
#include "daemon/views/read.h"

#define WRITER_TIMEOUT (10 * STOKER_SECOND)

/* Making and ending */

int
stoker_view_draft_new (const StokerViewPlace *place, guint64 key, const StokerCreds *creds, int fd,
                       StokerViewFile **result)
{
  g_autoptr (StokerViewFile) file = NULL;
  int made = fd < 0 ? fd : stoker_view_file_new (place, key, &file);
  if (made < 0) {
    stoker_close (&fd);
    return made;
  }
  StokerPages *pages = stoker_pages_new (fd, file->size);
  if (!pages)
    return -EIO;

  StokerViewDraft *draft = file->draft = g_new (StokerViewDraft, 1);
  *draft = (StokerViewDraft){ .creds = creds,
                              .page_count = stoker_pages_count (pages),
                              .base = stoker_edition_ref (place->edition),
                              .view = stoker_view_ref (file->view),
                              .pages = pages,
                              .follows = { place->edition->generation, place->edition->id } };
  guint64 row_bytes = stoker_tensor_row_bytes (stoker_view_tensor (file->view, &draft->first_row));
  draft->end_row = draft->first_row + (file->size - STOKER_NPY_HEADER) / MAX (row_bytes, 1);
  *result = g_steal_pointer (&file);
  return 0;
}

void
stoker_view_draft_free (StokerViewDraft *draft)
{
  stoker_view_unref (draft->view);
  stoker_edition_unref (draft->base);
  stoker_pages_free (draft->pages);
  pthread_mutex_destroy (&draft->turn);
  pthread_mutex_destroy (&draft->lock);
  g_free (draft->kept_as);
  g_free (draft);
}

static gboolean
expects_locked (const StokerViewDraft *draft)
{
  return draft->expected && stoker_now () < draft->expected_until;
}

/* Its node lives on for whoever reads it. */
static void
end_if_unused (StokerViewFile *file)
{
  StokerRoot *root = file->place.root;
  const StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&root->lock);
  if (draft->writers || expects_locked (draft) || (draft->page_count && !draft->refusal)
      || !g_ptr_array_remove (root->drafts, file))
    return;
  stoker_legacy_withdraw (file);
  file->refs--; /* the caller has another */
}

gboolean
stoker_view_draft_has_writers (StokerViewFile *file)
{
  STOKER_LOCK_GUARD (&file->place.root->lock);
  return file->draft->writers > 0;
}

GPtrArray *
stoker_view_drafts_all (StokerViews *views)
{
  GPtrArray *files = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_view_file_unref);
  STOKER_LOCK_GUARD (&views->lock);
  GHashTableIter each;
  g_hash_table_iter_init (&each, views->roots);
  for (StokerRoot *root = NULL; g_hash_table_iter_next (&each, NULL, (void **)&root);) {
    STOKER_LOCK_GUARD (&root->lock);
    for (guint i = 0; i < root->drafts->len; i++)
      g_ptr_array_add (files, stoker_view_file_ref (root->drafts->pdata[i]));
  }
  return files;
}

void
stoker_view_drafts_expire (StokerViews *views)
{
  g_autoptr (GPtrArray) files = stoker_view_drafts_all (views);
  for (guint i = 0; i < files->len; i++)
    end_if_unused (files->pdata[i]);
}

/* Where the name leads */

/* This mount's commits may be further than the caller has seen, and one may be on the share before it is
 * noted. */
static gboolean
is_current_locked (const StokerViewFile *file, guint64 generation)
{
  return !file->draft->is_refused
         && file->draft->follows.generation + file->place.root->is_committing >= generation;
}

gboolean
stoker_view_draft_is_current (StokerViewFile *file, guint64 generation)
{
  StokerRoot *root = file->place.root;
  STOKER_LOCK_GUARD (&root->lock);
  return is_current_locked (file, generation) && g_ptr_array_find (root->drafts, file, NULL);
}

static StokerViewFile *
latest_locked (const StokerViewPlace *place)
{
  const GPtrArray *drafts = place->root->drafts;
  for (guint i = drafts->len; i-- > 0;)
    if (g_str_equal (((StokerViewFile *)drafts->pdata[i])->place.path, place->path))
      return drafts->pdata[i];
  return NULL;
}

StokerViewFile *
stoker_view_drafts_lead (const StokerViewPlace *place)
{
  STOKER_LOCK_GUARD (&place->root->lock);
  StokerViewFile *file = latest_locked (place);
  gboolean leads = file
                   && (expects_locked (file->draft)
                       || (file->draft->page_count && is_current_locked (file, place->edition->generation)));
  return leads ? stoker_view_file_ref (file) : NULL;
}

/* Opening */

static gboolean
admit (StokerViewFile *file, guint64 generation)
{
  StokerRoot *root = file->place.root;
  StokerViewDraft *draft = file->draft;
  STOKER_LOCK_GUARD (&root->lock);
  if (!draft || !g_ptr_array_find (root->drafts, file, NULL)
      || !(expects_locked (draft) || is_current_locked (file, generation)))
    return FALSE;
  draft->expected -= draft->expected > 0;
  draft->writers++;
  stoker_legacy_leave (file);
  return TRUE;
}

/* Has the name lead to a draft of the newest generation, for a writer who will come back. */
static int
expect_writer (const StokerViewPlace *place, const StokerCreds *creds)
{
  g_autoptr (StokerViewFile) fresh = NULL;
  int result = stoker_view_draft_new (place, (guint64)g_random_int () << 32 | g_random_int (), creds,
                                      stoker_scratch_file (place->root->views->vfs), &fresh);
  if (result < 0)
    return result;
  STOKER_LOCK_GUARD (&place->root->lock);
  StokerViewFile *file = latest_locked (place);
  if (!file || !is_current_locked (file, place->edition->generation)) {
    file = g_steal_pointer (&fresh);
    g_ptr_array_add (place->root->drafts, file);
    stoker_view_draft_catch_up (file);
  }
  file->draft->expected = expects_locked (file->draft) ? file->draft->expected + 1 : 1;
  file->draft->expected_until = stoker_now () + WRITER_TIMEOUT;
  return 0;
}

static int
check_rights (StokerViewFile *file, const StokerCall *call, gint64 since)
{
  StokerCachedIo *io = file->place.edition->io;
  g_autofree char *manifests = stoker_cached_io_path (io, STOKER_MANIFESTS);
  int result = stoker_view_file_check_rights (file, call, since);
  return result < 0 ? result : stoker_source_access (io->vfs->cache->source, call, manifests, W_OK);
}

void
stoker_view_draft_own (StokerOpenFile *writer)
{
  writer->layer = STOKER_LAYER_VIEW;
  writer->state = g_new0 (atomic_bool, 1);
  writer->free_state = g_free;
}

static int
open_to_write (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call)
{
  if (!file->is_writable)
    return -EACCES;
  if (change->file->flags & O_TRUNC)
    return -EPERM;
  if (!call)
    return -EAGAIN;

  g_auto (StokerViewPlace) place = { 0 };
  stoker_view_place_parse (&place, file->place.root, file->place.path);
  int result = stoker_view_place_find (&place, call, change->request.arrived_at);
  if (result == 0 && place.is_ghost) {
    stoker_ghosts_lay (&place);
    result = -ENOENT;
  }
  if (result < 0)
    return result == -ENOENT ? -ESTALE : result;
  /* The node may be of an older generation, whose rights say nothing. */
  g_autoptr (StokerViewFile) newest = NULL;
  result = stoker_view_file_new (&place, 0, &newest);
  if (result == 0)
    result = check_rights (newest, call, change->request.arrived_at);
  if (result < 0)
    return result;

  if (!admit (file, place.edition->generation)) {
    result = expect_writer (&place, call->creds);
    return result < 0 ? result : -ESTALE;
  }
  stoker_view_draft_own (change->file);
  return 0;
}

/* Returns TRUE if no writer is left. */
static gboolean
note_close (StokerViewFile *file, atomic_bool *is_counted)
{
  STOKER_LOCK_GUARD (&file->place.root->lock);
  file->draft->writers -= !atomic_exchange (is_counted, TRUE);
  return !file->draft->writers;
}

/* Data */

typedef struct {
  StokerEdition *edition;
  StokerView *view;
} Base;

static void
clear_base (Base *base)
{
  g_clear_pointer (&base->view, stoker_view_unref);
  g_clear_pointer (&base->edition, stoker_edition_unref);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Base, clear_base)

/* Lays the pages over what @base has put in @buffer. Returns 1 if another base has to be read first. */
static int
overlay (StokerViewDraft *draft, Base *base, guint64 offset, gsize size, guint8 *buffer)
{
  STOKER_LOCK_GUARD (&draft->lock);
  if (base->view == draft->view || stoker_pages_cover (draft->pages, offset, size))
    return stoker_pages_overlay (draft->pages, offset, size, buffer);
  clear_base (base);
  *base = (Base){ stoker_edition_ref (draft->base), stoker_view_ref (draft->view) };
  return 1;
}

int
stoker_view_draft_read (StokerViewFile *file, const StokerCall *call, guint64 offset, gsize size,
                        guint8 *buffer)
{
  g_auto (Base) base = { 0 };
  for (;;) {
    int result = overlay (file->draft, &base, offset, size, buffer);
    if (result <= 0)
      return result;
    result = stoker_view_fetch (file, base.edition, base.view, call, offset, size, buffer);
    if (result < 0)
      return result;
  }
}

static int
put (StokerViewDraft *draft, guint64 offset, const void *data, gsize size)
{
  STOKER_LOCK_GUARD (&draft->lock);
  int result = stoker_pages_write (draft->pages, offset, data, size);
  draft->page_count = stoker_pages_count (draft->pages);
  draft->refusal = 0;
  return result;
}

/* Makes a written page of the one in which a write begins or ends at @edge, unless that is a page's own edge.
 */
static int
fill_page (StokerViewFile *file, const StokerCall *call, guint64 edge)
{
  guint64 offset = edge - edge % STOKER_PAGE;
  gsize size = MIN (file->size - offset, STOKER_PAGE);
  guint8 page[STOKER_PAGE];
  if (edge == offset || edge == file->size || stoker_pages_cover (file->draft->pages, offset, size))
    return 0;
  int result = call ? stoker_view_draft_read (file, call, offset, size, page) : -EAGAIN;
  return result < 0 ? result : put (file->draft, offset, page, size);
}

/* The header may be written over, but only with itself. */
static int
check_header (StokerViewFile *file, const StokerCall *call, guint64 offset, const void *data, gsize size)
{
  guint8 header[STOKER_NPY_HEADER];
  int result =
      call ? stoker_view_fetch (file, file->place.edition, file->view, call, offset, size, header) : -EAGAIN;
  return result == 0 && memcmp (header, data, size) != 0 ? -EPERM : result;
}

static int
write_in_turn (StokerViewFile *file, const StokerChangeRequest *change, const StokerCall *call)
{
  guint64 offset = change->offset, end = offset + change->size;
  gsize in_header = MIN (end, STOKER_NPY_HEADER) - MIN (offset, STOKER_NPY_HEADER);
  int result = in_header ? check_header (file, call, offset, change->data, in_header) : 0;
  offset += in_header;
  if (result < 0 || offset == end)
    return result;
  result = fill_page (file, call, offset);
  if (result == 0)
    result = fill_page (file, call, end);
  return result < 0 ? result
                    : put (file->draft, offset, (const guint8 *)change->data + in_header, end - offset);
}

static int
write_range (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call)
{
  pthread_mutex_t *turn = &file->draft->turn;
  if (change->offset + change->size > file->size)
    return -EFBIG;
  if (call ? pthread_mutex_lock (turn) : pthread_mutex_trylock (turn))
    return -EAGAIN;
  int result = write_in_turn (file, change, call);
  pthread_mutex_unlock (turn);
  return result;
}

static int
release (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call)
{
  if (!change->file || !change->file->state || !note_close (file, change->file->state))
    return 0;
  if (file->draft->page_count && !call)
    return -EAGAIN;
  if (file->draft->page_count) {
    stoker_change_reply_early (change);
    stoker_view_draft_commit (file, TRUE);
  }
  end_if_unused (file);
  return 0;
}

int
stoker_view_draft_change (StokerViewFile *file, StokerChangeRequest *change, const StokerCall *call)
{
  if (change->verb == STOKER_VERB_OPEN)
    return open_to_write (file, change, call);
  if (!file->draft)
    return change->verb >= STOKER_VERB_FLUSH ? 0 : -EBADF;
  if (!call)
    change->request.extra_time = stoker_view_draft_commit_time (file->draft);

  switch (change->verb) {
  case STOKER_VERB_WRITE:
    return write_range (file, change, call);
  case STOKER_VERB_ALLOCATE:
    if (change->flags)
      return -EOPNOTSUPP;
    return change->offset + change->size > file->size ? -EFBIG : 0;
  case STOKER_VERB_SYNC:
    return call ? stoker_view_draft_commit (file, FALSE) : -EAGAIN;
  case STOKER_VERB_RELEASE:
    return release (file, change, call);
  default:
    return 0;
  }
}
