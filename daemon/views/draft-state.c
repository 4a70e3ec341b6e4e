#include "daemon/views/draft-state.h"

StokerViewDraft *
stoker_draft_state_new (StokerViewVersion *base, StokerView *view, const StokerCreds *creds,
                        StokerPages *pages)
{
  StokerViewDraft *draft = g_new (StokerViewDraft, 1);
  *draft = (StokerViewDraft){ .creds = creds,
                              .page_count = stoker_pages_count (pages),
                              .base = stoker_view_version_ref (base),
                              .view = stoker_view_ref (view),
                              .pages = pages,
                              .follows = { base->generation, base->id } };
  guint64 row_bytes = stoker_tensor_row_bytes (stoker_view_tensor (view, &draft->first_row));
  draft->end_row = draft->first_row + (stoker_view_size (view) - STOKER_NPY_HEADER) / MAX (row_bytes, 1);
  return draft;
}

void
stoker_draft_state_free (StokerViewDraft *draft)
{
  stoker_view_unref (draft->view);
  stoker_view_version_unref (draft->base);
  stoker_pages_free (draft->pages);
  pthread_mutex_destroy (&draft->write_lock);
  pthread_mutex_destroy (&draft->lock);
  g_free (draft->saved_as);
  g_free (draft);
}
