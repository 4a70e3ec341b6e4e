/* Whole tensors that arrive a few rows at a time. Each becomes a block of one file, unless it stays small. */
#include "lib/store/commit-private.h"

/* A GString that holds this stays within 1 MiB. */
#define BUFFER_SIZE (STOKER_MIB - STOKER_CHUNK)

struct StokerAppender {
  StokerDraft *draft;
  StokerTensor tensor; /* has the rows so far */
  GString *unwritten;
  StokerPiece *block; /* NULL until the first write */
  StokerSink sink;
  gboolean ended;
};

StokerAppender *
stoker_commit_append (StokerCommit *commit, const StokerTensor *tensor, GError **error)
{
  guint64 shape[STOKER_MAX_DIMS] = { 0 };
  for (guint i = 1; i < MIN (tensor->ndim, STOKER_MAX_DIMS); i++)
    shape[i] = tensor->shape[i];
  StokerTensor empty = { tensor->name, shape, tensor->ndim, tensor->dtype };
  if (!stoker_tensor_check (&empty, STOKER_ERROR_USAGE, error)
      || !(stoker_tensor_has_rows (&empty)
           || stoker_fail (error, STOKER_ERROR_USAGE, tensor->name, "has no rows to append to"))
      || !stoker_commit_claim (commit, tensor->name, STOKER_CHANGE_WHOLE, error))
    return NULL;

  StokerAppender *appender = g_new0 (StokerAppender, 1);
  *appender =
      (StokerAppender){ commit->draft, stoker_tensor_copy (&empty), .unwritten = g_string_new (NULL) };
  g_ptr_array_add (commit->appenders, appender);
  /* This holds its place in the order of tensors. */
  stoker_manifest_put (commit->next, stoker_entry_new (&empty, NULL, 0));
  return appender;
}

void
stoker_appender_free (StokerAppender *appender)
{
  stoker_sink_clear (&appender->sink);
  stoker_piece_unref (appender->block);
  if (appender->unwritten)
    g_string_free (appender->unwritten, TRUE);
  stoker_tensor_clear (&appender->tensor);
  g_free (appender);
}

static gboolean
write_out (StokerAppender *appender, GError **error)
{
  StokerDraft *draft = appender->draft;
  if (!appender->block) {
    g_autofree char *name = stoker_draft_new_name (draft);
    appender->block = stoker_piece_new (name, stoker_tensor_row_bytes (&appender->tensor));
    if (!stoker_make_block (draft, appender->block, error)
        || !stoker_sink_open (&appender->sink, draft->io, appender->block, 0, error))
      return FALSE;
  }
  gboolean written =
      stoker_sink_write (&appender->sink, appender->unwritten->str, appender->unwritten->len, error);
  g_string_truncate (appender->unwritten, 0);
  return written;
}

gboolean
stoker_appender_add (StokerAppender *appender, const void *rows, guint64 row_count, GError **error)
{
  g_assert (!appender->ended);
  stoker_tensor_set_rows (&appender->tensor, appender->tensor.shape[0] + row_count);
  guint64 size = row_count * stoker_tensor_row_bytes (&appender->tensor);
  for (guint64 done = 0, taken = 0; done < size; done += taken) {
    taken = MIN (size - done, BUFFER_SIZE - appender->unwritten->len);
    g_string_append_len (appender->unwritten, (const char *)rows + done, (gssize)taken);
    if (appender->unwritten->len == BUFFER_SIZE && !write_out (appender, error))
      return FALSE;
  }
  return TRUE;
}

gboolean
stoker_appender_end (StokerAppender *appender, GError **error)
{
  gboolean ended = appender->ended;
  appender->ended = TRUE;
  if (ended || stoker_tensor_bytes (&appender->tensor) < STOKER_CHUNK)
    return TRUE;
  if (!write_out (appender, error) || !stoker_sink_finish (&appender->sink, error))
    return FALSE;
  g_string_free (g_steal_pointer (&appender->unwritten), TRUE);

  stoker_piece_add_slice (appender->block, appender->tensor.shape[0], 1);
  stoker_draft_put_file (appender->draft, stoker_piece_sums_path (appender->block, 0),
                         g_steal_pointer (&appender->sink.sums));
  stoker_put_block_header (appender->draft, appender->block, &appender->tensor, &appender->sink.byte_sum);
  return TRUE;
}

gboolean
stoker_commit_end_appenders (StokerCommit *commit, GError **error)
{
  g_autofree StokerTensor *small = g_new (StokerTensor, commit->appenders->len);
  g_autofree const void **memory = g_new (const void *, commit->appenders->len);
  gsize count = 0;
  for (guint i = 0; i < commit->appenders->len; i++) {
    StokerAppender *appender = commit->appenders->pdata[i];
    if (!stoker_appender_end (appender, error))
      return FALSE;
    if (!appender->unwritten) {
      stoker_manifest_put (commit->next, stoker_entry_new (&appender->tensor, appender->block, 0));
    } else {
      small[count] = appender->tensor;
      memory[count++] = appender->unwritten->str;
    }
  }
  return !count
         || stoker_write_wholes (commit->draft, small, count, &(StokerSupply){ .memory = memory },
                                 commit->next, error);
}
