#include "daemon/writes/overlay/notes.h"

#include "daemon/protocol/wire.h"
#include "daemon/writes/journal/record.h"
#include "daemon/writes/overlay/acl-rules.h"
#include "lib/base/path.h"

#define MOST_NOTES 100 /* of each kind, for each user; the rest are counted */

typedef struct {
  guint64 number;
  uid_t uid;
  gboolean is_incident;
  gboolean has_reached_owner;
  guint64 more; /* that have followed it, and are in the log alone */
  char *text;
} Note;

struct StokerNotes {
  GQueue all;
  guint64 last_number;
  StokerLoss loss;
  gboolean is_unsaved;
};

static void
free_note (Note *note)
{
  g_free (note->text);
  g_free (note);
}

/* The record */

void
stoker_notes_save_locked (StokerOverlay *overlay)
{
  StokerNotes *notes = overlay->notes;
  json_t *incidents = json_array ();
  for (const GList *link = notes->all.head; link; link = link->next) {
    const Note *note = link->data;
    if (note->is_incident)
      json_array_append_new (incidents, json_pack ("{s:I, s:I, s:b, s:I, s:s}", "number",
                                                   (json_int_t)note->number, "uid", (json_int_t)note->uid,
                                                   "has_reached_owner", note->has_reached_owner, "more",
                                                   (json_int_t)note->more, "text", note->text));
  }
  gboolean is_empty = !json_array_size (incidents) && !notes->loss.until;
  g_autoptr (json_t) record =
      json_pack ("{s:o, s:o, s:[I, I]}", "source", stoker_json_text (overlay->vfs->places->source),
                 "incidents", incidents, "loss", (json_int_t)notes->loss.from, (json_int_t)notes->loss.until);
  notes->is_unsaved =
      stoker_record_save (overlay->dir, STOKER_INCIDENTS_RECORD, is_empty ? NULL : record) < 0;
}

void
stoker_notes_load_locked (StokerOverlay *overlay)
{
  StokerNotes *notes = overlay->notes = g_new0 (StokerNotes, 1);
  g_autoptr (json_t) record = stoker_record_load (overlay->dir, STOKER_INCIDENTS_RECORD);
  g_autoptr (json_t) source = stoker_json_text (overlay->vfs->places->source);
  gboolean is_ours = json_equal (json_object_get (record, "source"), source);
  const json_t *incidents = json_object_get (record, "incidents"), *loss = json_object_get (record, "loss");
  /* A client may confirm what the process before has told it, which must not cover what this one adds. */
  notes->last_number = g_get_real_time ();

  for (gsize i = 0; i < json_array_size (incidents); i++) {
    json_int_t number = 0, uid = 0, more = 0;
    int has_reached_owner = FALSE;
    const char *text = NULL;
    if (json_unpack (json_array_get (incidents, i), "{s:I, s:I, s:b, s:I, s:s}", "number", &number, "uid",
                     &uid, "has_reached_owner", &has_reached_owner, "more", &more, "text", &text)
        != 0)
      continue;
    g_warning ("earlier: %s", text);
    Note note = { number, uid, TRUE, has_reached_owner, more, is_ours ? g_strdup (text) : NULL };
    if (is_ours)
      g_queue_push_tail (&notes->all, g_memdup2 (&note, sizeof note));
    notes->last_number = MAX (notes->last_number, note.number);
  }
  if (is_ours)
    notes->loss = (StokerLoss){ json_integer_value (json_array_get (loss, 0)),
                                json_integer_value (json_array_get (loss, 1)) };
  else if (record)
    stoker_notes_save_locked (overlay);
}

StokerLoss
stoker_notes_loss_locked (const StokerOverlay *overlay)
{
  return overlay->notes->loss;
}

void
stoker_notes_set_loss_locked (StokerOverlay *overlay, StokerLoss loss)
{
  overlay->notes->loss = loss;
  stoker_notes_save_locked (overlay);
}

/* Adding */

static char *
printable_line (StokerOverlay *overlay, const char *path, const char *text)
{
  g_autofree char *whole =
      *path == '/' ? g_strdup (path) : stoker_path_join (overlay->vfs->places->source, path);
  g_autofree char *line = g_strdup_printf ("%s: %s", whole, text);
  return stoker_text_printable (line);
}

static G_GNUC_PRINTF (5, 0) void add_locked (StokerOverlay *overlay, uid_t uid, gboolean is_incident,
                                             const char *path, const char *format, va_list arguments)
{
  StokerNotes *notes = overlay->notes;
  g_autofree char *text = g_strdup_vprintf (format, arguments);
  g_free (overlay->last_error);
  overlay->last_error = printable_line (overlay, path, text);
  g_warning ("%s", overlay->last_error);

  guint count = 0;
  Note *last = NULL;
  for (const GList *link = notes->all.head; link; link = link->next) {
    Note *note = link->data;
    if (note->uid != uid || note->is_incident != is_incident)
      continue;
    if (g_str_equal (note->text, overlay->last_error)) { /* as from a step that is replayed */
      note->number = ++notes->last_number;
      note->has_reached_owner = FALSE;
      return;
    }
    count++;
    last = note;
  }
  if (last && count >= MOST_NOTES) {
    gboolean is_news = last->has_reached_owner || !last->more;
    *last = (Note){ ++notes->last_number, uid, is_incident, FALSE, last->more + 1, last->text };
    if (!is_news)
      return;
  } else {
    Note note = { ++notes->last_number, uid, is_incident, FALSE, 0, g_strdup (overlay->last_error) };
    g_queue_push_tail (&notes->all, g_memdup2 (&note, sizeof note));
  }
  /* Before the journal hears that the step has ended. */
  if (is_incident)
    stoker_notes_save_locked (overlay);
}

void
stoker_note_locked (StokerOverlay *overlay, const char *path, const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  add_locked (overlay, geteuid (), FALSE, path, format, arguments);
  va_end (arguments);
}

void
stoker_incident_locked (StokerOverlay *overlay, const StokerCreds *creds, const char *path,
                        const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  add_locked (overlay, stoker_uid_of (creds), TRUE, path, format, arguments);
  va_end (arguments);
}

const char *
stoker_step_error_text (int error)
{
  if (error == -ENOTRECOVERABLE)
    return "this node's disk failed to store it, and it has no checksum";
  return error == -EBADMSG ? "its staged data is damaged" : g_strerror (-error);
}

void
stoker_note_error_locked (StokerOverlay *overlay, const char *path, int error)
{
  char *line = printable_line (overlay, path, stoker_step_error_text (error));
  if (g_strcmp0 (line, overlay->last_error) != 0)
    g_warning ("%s", line);
  g_free (overlay->last_error);
  overlay->last_error = line;
}

/* Telling */

static gboolean
is_for (const Note *note, const StokerCreds *creds)
{
  return creds ? note->uid == creds->uid : !note->has_reached_owner;
}

void
stoker_notes_report_locked (StokerOverlay *overlay, const StokerCreds *creds, json_t *report)
{
  json_t *lines = json_array ();
  guint64 incidents = 0;
  if (overlay->notes->is_unsaved)
    stoker_notes_save_locked (overlay);
  for (const GList *link = overlay->notes->all.head; link; link = link->next) {
    const Note *note = link->data;
    if (!is_for (note, creds))
      continue;
    json_array_append_new (lines, json_string (note->text));
    if (note->more)
      json_array_append_new (
          lines, json_sprintf ("and %" G_GUINT64_FORMAT " more, which the daemon's log has", note->more));
    incidents += note->is_incident ? 1 + note->more : 0;
  }
  json_object_update_new (report, json_pack ("{s:o, s:I, s:I}", "notes", lines, "incident_count",
                                             (json_int_t)incidents, "last_note",
                                             (json_int_t)overlay->notes->last_number));
}

void
stoker_notes_confirm_locked (StokerOverlay *overlay, const StokerCreds *creds, guint64 last_note)
{
  gboolean changes_record = FALSE;
  for (GList *link = overlay->notes->all.head, *next; link; link = next) {
    Note *note = link->data;
    next = link->next;
    if (note->number > last_note || !is_for (note, creds))
      continue;
    changes_record |= note->is_incident;
    note->has_reached_owner = TRUE;
    if (creds || note->uid == geteuid () || note->uid == 0) {
      g_queue_delete_link (&overlay->notes->all, link);
      free_note (note);
    }
  }
  if (changes_record)
    stoker_notes_save_locked (overlay);
}
