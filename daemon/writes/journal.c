#include "daemon/writes/journal.h"

#include "daemon/writes/held.h"
#include "lib/base/hash.h"

#include <stdio.h>

#define DRAFT STOKER_JOURNAL_NAME ".new"
#define SIGNATURE "stoker journal "
#define FRAME_MAGIC "\xf7SJF"
#define HEADER_TYPE "(ttayay)"
#define LARGEST_JOURNAL (16 * STOKER_GIB)

/* Little-endian. The size has a check of its own, to tell a damaged one from a frame that is cut short. */
typedef struct {
  char magic[4];
  guint32 size, size_check, zero;
  guint64 checksum;
} FrameHead;

static FrameHead
head_of (const void *payload, gsize size)
{
  FrameHead head = { .size = GUINT32_TO_LE (size),
                     .size_check = GUINT32_TO_LE (~(guint32)size),
                     .checksum = GUINT64_TO_LE (stoker_hash (payload, size, size)) };
  memcpy (head.magic, FRAME_MAGIC, sizeof head.magic);
  return head;
}

static void
append_frame (GString *out, GBytes *frame)
{
  gsize size = 0;
  const char *payload = g_bytes_get_data (frame, &size);
  FrameHead head = head_of (payload, size);
  g_string_append_len (out, (const char *)&head, sizeof head);
  g_string_append_len (out, payload, (gssize)size);
}

/* Reading */

typedef enum { WHOLE, CUT_SHORT, DAMAGED } Soundness;

static Soundness
read_frame (const char *at, gsize left, GBytes **frame)
{
  FrameHead head;
  if (left < sizeof head)
    return CUT_SHORT;
  memcpy (&head, at, sizeof head);
  gsize size = GUINT32_FROM_LE (head.size);
  if (memcmp (head.magic, FRAME_MAGIC, sizeof head.magic) != 0 || head.size != ~head.size_check)
    return DAMAGED;
  if (size > left - sizeof head)
    return CUT_SHORT;
  if (head_of (at + sizeof head, size).checksum != head.checksum)
    return DAMAGED;
  *frame = g_bytes_new (at + sizeof head, size);
  return WHOLE;
}

/* A filesystem may leave zeros where a write had not arrived when the power went. */
static gboolean
is_blank (const char *at, gsize size)
{
  return !size || (!*at && !memcmp (at, at + 1, size - 1));
}

static void
take_header (StokerJournalContent *content, GBytes *frame)
{
  g_autoptr (GVariant) value =
      g_variant_ref_sink (g_variant_new_from_bytes (G_VARIANT_TYPE (HEADER_TYPE), frame, FALSE));
  StokerJournalHeader *header = &content->header;
  g_variant_get (value, "(tt^ay^ay)", &header->fingerprint, &header->first_id, &header->source,
                 &header->boot_id);
  content->has_header = TRUE;
}

static void
parse (const char *data, gsize size, StokerJournalContent *content)
{
  const char *line_end = memchr (data, '\n', MIN (size, 32));
  gboolean is_signed = line_end && g_str_has_prefix (data, SIGNATURE);
  content->format = is_signed ? g_ascii_strtoull (data + strlen (SIGNATURE), NULL, 10) : 0;
  content->is_damaged = !content->format;
  if (content->format > STOKER_JOURNAL_FORMAT)
    return;

  gsize header_at = strlen (SIGNATURE G_STRINGIFY (STOKER_JOURNAL_FORMAT) "\n");
  for (gsize at = header_at; at < size;) {
    g_autoptr (GBytes) frame = NULL;
    Soundness soundness = read_frame (data + at, size - at, &frame);
    if (soundness == CUT_SHORT || (soundness == DAMAGED && is_blank (data + at, size - at)))
      break;
    gsize next = frame ? at + sizeof (FrameHead) + g_bytes_get_size (frame) : size;
    const char *magic =
        frame ? NULL : memmem (data + at + 1, size - at - 1, FRAME_MAGIC, strlen (FRAME_MAGIC));
    content->is_damaged |= !frame;
    if (frame && at == header_at)
      take_header (content, frame);
    else
      g_ptr_array_add (content->frames, g_steal_pointer (&frame));
    at = magic ? (gsize)(magic - data) : next;
  }
  content->is_damaged |= !content->has_header;
}

int
stoker_journal_read (int dir, StokerJournalContent *content)
{
  struct stat st;
  *content =
      (StokerJournalContent){ .frames = g_ptr_array_new_with_free_func ((GDestroyNotify)g_bytes_unref) };
  stoker_autofd int fd = openat (dir, STOKER_JOURNAL_NAME, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (fd < 0 || fstat (fd, &st) != 0)
    return errno == ENOENT ? 0 : -errno;
  g_autofree char *data = (guint64)st.st_size <= LARGEST_JOURNAL ? g_try_malloc0 (st.st_size + 1) : NULL;
  gssize size = data ? stoker_pread_full (fd, data, st.st_size, 0) : -EFBIG;
  if (size >= 0)
    parse (data, size, content);
  return (int)MIN (size, 0);
}

void
stoker_journal_content_clear (StokerJournalContent *content)
{
  g_clear_pointer (&content->frames, g_ptr_array_unref);
  g_clear_pointer (&content->header.source, g_free);
  g_clear_pointer (&content->header.boot_id, g_free);
}

/* Writing */

int
stoker_journal_rewrite (StokerJournal *journal, const StokerJournalHeader *header, const GPtrArray *frames)
{
  g_autoptr (GString) out = g_string_new (SIGNATURE G_STRINGIFY (STOKER_JOURNAL_FORMAT) "\n");
  g_autoptr (GVariant) value = g_variant_ref_sink (
      g_variant_new ("(tt^ay^ay)", header->fingerprint, header->first_id, header->source, header->boot_id));
  g_autoptr (GBytes) first = g_variant_get_data_as_bytes (value);
  append_frame (out, first);
  for (guint i = 0; i < frames->len; i++)
    append_frame (out, frames->pdata[i]);

  g_autoptr (StokerDescriptor) file = stoker_descriptor_new (stoker_result (
      openat (journal->dir, DRAFT, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600)));
  int result = file->fd < 0 ? file->fd : (int)MIN (stoker_pwrite_full (file->fd, out->str, out->len, 0), 0);
  if (result == 0
      && (fsync (file->fd) != 0 || renameat (journal->dir, DRAFT, journal->dir, STOKER_JOURNAL_NAME) != 0))
    result = -errno;
  if (result < 0) {
    unlinkat (journal->dir, DRAFT, 0);
    return result;
  }
  g_clear_pointer (&journal->file, stoker_descriptor_unref);
  journal->file = g_steal_pointer (&file);
  journal->size = journal->reserved = out->len;
  return stoker_result (fsync (journal->dir));
}

int
stoker_journal_append (StokerJournal *journal, GBytes *frame)
{
  g_autoptr (GString) out = g_string_sized_new (sizeof (FrameHead) + g_bytes_get_size (frame));
  append_frame (out, frame);
  gssize result = stoker_pwrite_full (journal->file->fd, out->str, out->len, journal->size);
  journal->size += MAX (result, 0);
  journal->reserved = MAX (journal->reserved, journal->size);
  return (int)MIN (result, 0);
}

int
stoker_journal_reserve (StokerJournal *journal, guint64 headroom)
{
  if (journal->reserved >= journal->size + headroom)
    return 0;
  int result = stoker_result (
      fallocate (journal->file->fd, FALLOC_FL_KEEP_SIZE, (off_t)journal->size, (off_t)(2 * headroom)));
  if (result < 0 && result != -EOPNOTSUPP)
    return result;
  journal->reserved = journal->size + 2 * headroom;
  return 0;
}

int
stoker_journal_remove (StokerJournal *journal)
{
  if (unlinkat (journal->dir, STOKER_JOURNAL_NAME, 0) != 0 && errno != ENOENT)
    return -errno;
  g_clear_pointer (&journal->file, stoker_descriptor_unref);
  journal->size = journal->reserved = 0;
  return stoker_result (fsync (journal->dir));
}
