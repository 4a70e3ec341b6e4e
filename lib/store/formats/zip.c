#include "lib/store/formats/zip.h"

#include <zlib.h>

enum {
  LOCAL_MAGIC = 0x04034b50,
  CENTRAL_MAGIC = 0x02014b50,
  END_MAGIC = 0x06054b50,
  END64_MAGIC = 0x06064b50,
  LOCATOR_MAGIC = 0x07064b50,
};
enum { LOCAL_SIZE = 30, CENTRAL_SIZE = 46, END_SIZE = 22, END64_SIZE = 56, LOCATOR_SIZE = 20 };
enum { ZIP64_FIELD = 1, PADDING_FIELD = 'F' | 'B' << 8, ALIGNMENT = 64, FIRST_DOS_DAY = 0x21 };

#define STEP (256 * STOKER_KIB)

/* ---- Laying out ---- */

static void
put (GString *out, guint64 value, int width)
{
  g_string_append_len (out, (char *)&value, width);
}

/* The fields that a local and a central header share. */
static void
put_common (GString *out, const char *name, guint64 size, guint32 crc, gboolean wide, gsize extra_size)
{
  put (out, wide ? 45 : 20, 2); /* the version that is needed */
  put (out, 0, 6);              /* flags, method, time */
  put (out, FIRST_DOS_DAY, 2);
  put (out, crc, 4);
  put (out, wide ? G_MAXUINT32 : size, 4);
  put (out, wide ? G_MAXUINT32 : size, 4);
  put (out, strlen (name), 2);
  put (out, extra_size, 2);
}

static void
put_zip64_field (GString *out, const guint64 *values, guint count)
{
  put (out, ZIP64_FIELD, 2);
  put (out, count * sizeof *values, 2);
  g_string_append_len (out, (const char *)values, (gssize)(count * sizeof *values));
}

void
stoker_zip_begin_member (StokerZipLayout *zip, const char *name, guint64 size, guint32 crc)
{
  guint64 offset = stoker_view_size (zip->view);
  const guint64 wide_values[] = { size, size, offset };
  gboolean wide = size >= G_MAXUINT32 || offset >= G_MAXUINT32;
  gsize extra_size = (wide ? 20 : 0) + 4;
  gsize padding = -(offset + LOCAL_SIZE + strlen (name) + extra_size) % ALIGNMENT;

  g_autoptr (GString) local = g_string_new (NULL);
  put (local, LOCAL_MAGIC, 4);
  put_common (local, name, size, crc, wide, extra_size + padding);
  g_string_append (local, name);
  if (wide)
    put_zip64_field (local, wide_values, 2);
  put (local, PADDING_FIELD, 2);
  put (local, padding, 2);
  g_string_append_len (local, (char[ALIGNMENT]){ 0 }, (gssize)padding);
  stoker_view_add_bytes (zip->view, local->str, local->len);

  GString *central = zip->directory;
  put (central, CENTRAL_MAGIC, 4);
  put (central, 45, 2); /* made by */
  put_common (central, name, size, crc, wide, wide ? 28 : 0);
  put (central, 0, 6); /* comment, disk, internal attributes */
  put (central, 0, 4); /* external attributes */
  put (central, wide ? G_MAXUINT32 : offset, 4);
  g_string_append (central, name);
  if (wide)
    put_zip64_field (central, wide_values, 3);
  zip->count++;
}

void
stoker_zip_end (StokerZipLayout *zip)
{
  GString *out = zip->directory;
  guint64 offset = stoker_view_size (zip->view), size = out->len;
  if (offset + size >= G_MAXUINT32 || zip->count >= G_MAXUINT16) {
    put (out, END64_MAGIC, 4);
    put (out, END64_SIZE - 12, 8);
    put (out, 45, 2);
    put (out, 45, 2);
    put (out, 0, 8); /* disks */
    put (out, zip->count, 8);
    put (out, zip->count, 8);
    put (out, size, 8);
    put (out, offset, 8);

    put (out, LOCATOR_MAGIC, 4);
    put (out, 0, 4);
    put (out, offset + size, 8);
    put (out, 1, 4);
  }
  put (out, END_MAGIC, 4);
  put (out, 0, 4); /* disks */
  put (out, MIN (zip->count, G_MAXUINT16), 2);
  put (out, MIN (zip->count, G_MAXUINT16), 2);
  put (out, MIN (size, G_MAXUINT32), 4);
  put (out, MIN (offset, G_MAXUINT32), 4);
  put (out, 0, 2); /* comment */
  stoker_view_add_bytes (zip->view, out->str, out->len);
}

/* ---- Reading ---- */

static guint64
get (const guint8 *at, int width)
{
  guint64 value = 0;
  memcpy (&value, at, width);
  return value;
}

static gboolean
damaged (const char *subject, GError **error)
{
  stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "the zip archive is truncated or damaged");
  return FALSE;
}

static gboolean
read_exactly (int fd, void *buffer, gsize size, guint64 offset, const char *subject, GError **error)
{
  ssize_t got = offset > G_MAXINT64 / 2 ? 0 : stoker_pread_full (fd, buffer, size, offset);
  if (got < 0)
    stoker_fail_errno (error, subject, "cannot read", (int)got);
  return got >= 0 && ((gsize)got == size || damaged (subject, error));
}

static gboolean
find_directory (int fd, guint64 file_size, guint64 *offset, guint64 *size, const char *subject,
                GError **error)
{
  gsize tail_size = MIN (file_size, LOCATOR_SIZE + END_SIZE + G_MAXUINT16);
  g_autofree guint8 *tail = g_malloc0 (tail_size + 1);
  if (!read_exactly (fd, tail, tail_size, file_size - tail_size, subject, error))
    return FALSE;
  gssize end = (gssize)tail_size - END_SIZE;
  while (end >= 0 && get (tail + end, 4) != END_MAGIC)
    end--;
  if (end < 0)
    return damaged (subject, error);
  *size = get (tail + end + 12, 4);
  *offset = get (tail + end + 16, 4);

  if (end >= LOCATOR_SIZE && get (tail + end - LOCATOR_SIZE, 4) == LOCATOR_MAGIC) {
    guint8 wide[END64_SIZE] = { 0 };
    if (!read_exactly (fd, wide, sizeof wide, get (tail + end - LOCATOR_SIZE + 8, 8), subject, error))
      return FALSE;
    if (get (wide, 4) != END64_MAGIC)
      return damaged (subject, error);
    *size = get (wide + 40, 8);
    *offset = get (wide + 48, 8);
  }
  if (*offset > file_size || *size > file_size - *offset)
    return damaged (subject, error);
  return *size <= STOKER_MAX_ZIP_DIRECTORY
         || stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject, "the zip directory is larger than %d MiB",
                         (int)(STOKER_MAX_ZIP_DIRECTORY / STOKER_MIB));
}

static void
widen (StokerZipMember *member, const guint8 *extra, gsize size)
{
  guint64 *fields[] = { &member->size, &member->stored_size, &member->header_offset };
  for (gsize at = 0; at + 4 <= size; at += 4 + get (extra + at + 2, 2)) {
    gsize next = at + 4, end = MIN (next + get (extra + at + 2, 2), size);
    for (guint i = 0; get (extra + at, 2) == ZIP64_FIELD && i < G_N_ELEMENTS (fields); i++) {
      if (*fields[i] == G_MAXUINT32 && next + 8 <= end) {
        *fields[i] = get (extra + next, 8);
        next += 8;
      }
    }
  }
}

/* Returns the length of the record, or 0. */
static gsize
parse_member (const guint8 *record, gsize room, GArray *members, const char *subject, GError **error)
{
  if (room < CENTRAL_SIZE || get (record, 4) != CENTRAL_MAGIC)
    return damaged (subject, error);
  gsize name_size = get (record + 28, 2), extra_size = get (record + 30, 2);
  gsize length = CENTRAL_SIZE + name_size + extra_size + get (record + 32, 2);
  guint method = get (record + 10, 2);
  if (length > room)
    return damaged (subject, error);
  if (get (record + 8, 2) & 1 || (method != 0 && method != Z_DEFLATED))
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject,
                        "a member is encrypted, or compressed by other means than deflate");

  StokerZipMember member = { g_strndup ((const char *)record + CENTRAL_SIZE, name_size),
                             .header_offset = get (record + 42, 4),
                             .stored_size = get (record + 20, 4),
                             .size = get (record + 24, 4),
                             .crc = get (record + 16, 4),
                             .deflated = method == Z_DEFLATED };
  widen (&member, record + CENTRAL_SIZE + name_size, extra_size);
  g_array_append_val (members, member);
  return length;
}

static void
clear_member (void *member)
{
  g_free (((StokerZipMember *)member)->name);
}

GArray *
stoker_zip_list (int fd, guint64 file_size, const char *subject, GError **error)
{
  guint64 offset = 0, size = 0;
  if (!find_directory (fd, file_size, &offset, &size, subject, error))
    return NULL;
  g_autofree guint8 *directory = g_malloc0 (size + 1);
  if (!read_exactly (fd, directory, size, offset, subject, error))
    return NULL;

  g_autoptr (GArray) members = g_array_new (FALSE, FALSE, sizeof (StokerZipMember));
  g_array_set_clear_func (members, clear_member);
  for (gsize at = 0, length = 0; at < size; at += length)
    if (!(length = parse_member (directory + at, size - at, members, subject, error)))
      return NULL;
  return g_steal_pointer (&members);
}

gboolean
stoker_zip_locate (int fd, guint64 file_size, const StokerZipMember *member, guint64 *offset,
                   const char *subject, GError **error)
{
  /* Deflate cannot do better than about 1032 to 1. */
  const guint64 best_ratio = 1100;
  guint8 local[LOCAL_SIZE] = { 0 };
  if (!read_exactly (fd, local, sizeof local, member->header_offset, subject, error))
    return FALSE;
  *offset = member->header_offset + LOCAL_SIZE + get (local + 26, 2) + get (local + 28, 2);
  return (get (local, 4) == LOCAL_MAGIC && *offset <= file_size && member->stored_size <= file_size - *offset
          && (member->deflated ? member->size / best_ratio <= member->stored_size
                               : member->size == member->stored_size))
         || damaged (subject, error);
}

typedef struct {
  z_stream stream;
  guint64 taken; /* of the stored bytes */
  guint8 *packed;
} Inflater;

static void
clear_inflater (Inflater *inflater)
{
  inflateEnd (&inflater->stream);
  g_free (inflater->packed);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Inflater, clear_inflater)

static gboolean
inflate_next (Inflater *inflater, int fd, guint64 offset, const StokerZipMember *member, guint8 *out,
              gsize size, const char *subject, GError **error)
{
  z_stream *stream = &inflater->stream;
  stream->next_out = out;
  stream->avail_out = size;
  while (stream->avail_out) {
    if (!stream->avail_in) {
      stream->next_in = inflater->packed;
      stream->avail_in = MIN (member->stored_size - inflater->taken, size);
      if (!read_exactly (fd, inflater->packed, stream->avail_in, offset + inflater->taken, subject, error))
        return FALSE;
      inflater->taken += stream->avail_in;
    }
    if (inflate (stream, Z_NO_FLUSH) != Z_OK && stream->avail_out)
      return damaged (subject, error);
  }
  return TRUE;
}

gboolean
stoker_zip_unpack (int fd, guint64 offset, const StokerZipMember *member, guint64 limit, StokerZipSink sink,
                   void *data, const char *subject, GError **error)
{
  limit = MIN (limit, member->size);
  g_auto (Inflater) inflater = { .packed = g_malloc (MIN (limit, STEP)) };
  g_autofree guint8 *out = g_malloc (MIN (limit, STEP));
  if (inflateInit2 (&inflater.stream, -MAX_WBITS) != Z_OK)
    return stoker_fail_errno (error, subject, "cannot unpack", ENOMEM);

  uLong crc = 0;
  for (guint64 done = 0; done < limit; done += STEP) {
    gsize size = MIN (limit - done, STEP);
    if (member->deflated ? !inflate_next (&inflater, fd, offset, member, out, size, subject, error)
                         : !read_exactly (fd, out, size, offset + done, subject, error))
      return FALSE;
    crc = crc32 (crc, out, size);
    if (sink && !sink (out, size, done, data, error))
      return FALSE;
  }
  return limit < member->size || crc == member->crc
         || stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "the member fails its CRC");
}
