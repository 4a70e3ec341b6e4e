#include "daemon/writes/journal/journal.h"

#include "lib/base/base.h"
#include "lib/base/hash.h"
#include "lib/base/test-hook.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define DRAFT STOKER_JOURNAL_NAME ".new"
#define SIGNATURE "stoker journal "
#define FRAME_MAGIC "\xf7SJF"
#define HEADER_TYPE "(ttayay)"
#define LARGEST_JOURNAL (16 * STOKER_GIB)
#define SECTOR 512

/* Little-endian. The size has a check of its own, to tell a damaged one from a frame that is cut short. */
typedef struct {
  char magic[4];
  guint32 size, size_check, zero;
  guint64 checksum;
} FrameHead;

const char *
stoker_boot_id (void)
{
  static char *id;
  if (!id) /* for tests, whose loss of power leaves the kernel running */
    id = g_strdup (STOKER_TEST_HOOK ("STOKER_BOOT_ID"));
  if (!id && !g_file_get_contents ("/proc/sys/kernel/random/boot_id", &id, NULL, NULL))
    id = g_uuid_string_random ();
  return id;
}

static FrameHead
head_of (const void *payload, gsize size)
{
  FrameHead head = { .size = GUINT32_TO_LE (size),
                     .size_check = GUINT32_TO_LE (~(guint32)size),
                     .checksum = GUINT64_TO_LE (stoker_hash (payload, size, size)) };
  memcpy (head.magic, FRAME_MAGIC, sizeof head.magic);
  return head;
}

/* With no @frame, a mark: an empty one. */
static void
append_frame (GString *out, GBytes *frame)
{
  gsize size = 0;
  const char *payload = frame ? g_bytes_get_data (frame, &size) : "";
  FrameHead head = head_of (payload, size);
  g_string_append_len (out, (const char *)&head, sizeof head);
  g_string_append_len (out, payload, (gssize)size);
}

/* Reading */

typedef enum { WHOLE, CUT_SHORT, DAMAGED } Integrity;

static Integrity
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

/* The zeros of a missing write begin where the file once ended, fill a sector, or run to the file's end. */
static gboolean
has_gap (const char *at, gsize size, gboolean is_last)
{
  static const char sector[SECTOR];
  return !*at || (is_last && !at[size - 1]) || memmem (at, size, sector, sizeof sector);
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
  guint torn_at = G_MAXUINT; /* the first frame that cannot be read */
  gboolean has_mark = FALSE;
  for (gsize at = header_at, next; at < size; at = next) {
    g_autoptr (GBytes) frame = NULL;
    Integrity integrity = read_frame (data + at, size - at, &frame);
    /* What precedes the first mark was synced before the file got its name, so no power cut has torn it. */
    content->is_damaged |= !frame && !has_mark;
    if (integrity == CUT_SHORT || (integrity == DAMAGED && is_blank (data + at, size - at)))
      break;
    if (!frame) {
      const char *magic = memmem (data + at + 1, size - at - 1, FRAME_MAGIC, strlen (FRAME_MAGIC));
      next = magic ? (gsize)(magic - data) : size;
      content->is_damaged |= !has_gap (data + at, next - at, !magic);
      torn_at = MIN (torn_at, content->frames->len);
      g_ptr_array_add (content->frames, NULL);
      continue;
    }
    next = at + sizeof (FrameHead) + g_bytes_get_size (frame);
    has_mark |= !g_bytes_get_size (frame);
    if (at == header_at)
      take_header (content, frame);
    else if (!g_bytes_get_size (frame))
      content->is_damaged |= torn_at != G_MAXUINT;
    else
      g_ptr_array_add (content->frames, g_steal_pointer (&frame));
  }
  content->is_damaged |= !content->has_header;
  if (torn_at == G_MAXUINT || content->is_damaged)
    return;
  /* What precedes the tear is all that a slightly earlier power cut would have left. */
  content->is_damaged = g_str_equal (content->header.boot_id, stoker_boot_id ());
  if (!content->is_damaged)
    g_ptr_array_set_size (content->frames, (int)torn_at);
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

/* A rewrite that has been taken over may still be writing to the old one. */
static int
create_draft (int dir)
{
  const int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
  int fd = openat (dir, DRAFT, flags, 0600);
  if (fd < 0 && errno == EEXIST && unlinkat (dir, DRAFT, 0) == 0)
    fd = openat (dir, DRAFT, flags, 0600);
  return stoker_result (fd);
}

/* @bytes and @lock may be NULL. */
static int
write_and_sync (int fd, const GString *bytes, pthread_mutex_t *lock)
{
  if (lock)
    pthread_mutex_unlock (lock);
  gssize wrote = bytes ? stoker_pwrite_full (fd, bytes->str, bytes->len, 0) : 0;
  int result = wrote < 0 ? (int)wrote : stoker_result (fsync (fd));
  if (lock)
    pthread_mutex_lock (lock);
  return result;
}

int
stoker_journal_rewrite (StokerJournal *journal, const StokerJournalHeader *header, const GPtrArray *frames,
                        pthread_mutex_t *lock)
{
  g_autoptr (GString) out = g_string_new (SIGNATURE G_STRINGIFY (STOKER_JOURNAL_FORMAT) "\n");
  g_autoptr (GVariant) value = g_variant_ref_sink (
      g_variant_new ("(tt^ay^ay)", header->fingerprint, header->first_id, header->source, header->boot_id));
  g_autoptr (GBytes) first = g_variant_get_data_as_bytes (value);
  append_frame (out, first);
  for (guint i = 0; i < frames->len; i++)
    append_frame (out, frames->pdata[i]);
  append_frame (out, NULL);

  g_autoptr (GString) arrears = journal->arrears = g_string_new (NULL);
  g_autoptr (StokerDescriptor) file = stoker_descriptor_new (create_draft (journal->dir));
  int result = file->fd < 0 ? file->fd : write_and_sync (file->fd, out, lock);
  if (journal->arrears != arrears)
    return 0;
  journal->arrears = NULL;
  if (result == 0) {
    gssize written = stoker_pwrite_full (file->fd, arrears->str, arrears->len, out->len);
    result = (int)MIN (written, 0);
  }
  if (result == 0)
    result = stoker_result (renameat (journal->dir, DRAFT, journal->dir, STOKER_JOURNAL_NAME));
  if (result < 0) {
    unlinkat (journal->dir, DRAFT, 0);
    return result;
  }
  g_clear_pointer (&journal->file, stoker_descriptor_unref);
  journal->file = g_steal_pointer (&file);
  journal->marked = out->len;
  journal->size = journal->reserved = out->len + arrears->len;
  return write_and_sync (journal->dir, NULL, lock);
}

int
stoker_journal_append (StokerJournal *journal, GBytes *frame)
{
  g_autoptr (GString) out = g_string_new (NULL);
  append_frame (out, frame);
  gssize result = stoker_pwrite_full (journal->file->fd, out->str, out->len, journal->size);
  if (journal->arrears)
    g_string_append_len (journal->arrears, out->str, (gssize)out->len);
  journal->size += MAX (result, 0);
  journal->reserved = MAX (journal->reserved, journal->size);
  return (int)MIN (result, 0);
}

int
stoker_journal_mark (StokerJournal *journal)
{
  int result = journal->marked == journal->size ? 0 : stoker_journal_append (journal, NULL);
  journal->marked = journal->size;
  return result;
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
  return 0;
}
