#include "lib/base/lines.h"

#include "lib/base/base.h"

#include <fcntl.h>
#include <zlib.h>

#define READ_SIZE (128 * STOKER_KIB)

typedef struct {
  const char *path;
  gsize max_line;
  const char *advice;
  StokerLineVisitor visit;
  void *data;

  gzFile file;
  GIConv utf16;       /* NULL for UTF-8 */
  GString *undecoded; /* of UTF-16 */
  GString *text;      /* read, and not yet visited */
  gsize scanned;      /* how much of it is known to have no line end */
  guint64 lines;
  gboolean after_return; /* the last line ended in CR, so an LF that follows belongs to it */
} Reader;

static void
reader_clear (Reader *reader)
{
  if (!reader->file)
    return;
  gzclose (reader->file);
  if (reader->utf16)
    g_iconv_close (reader->utf16);
  g_string_free (reader->undecoded, TRUE);
  g_string_free (reader->text, TRUE);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Reader, reader_clear)

/* Returns the number of bytes added to @to, or -1. */
static int
read_more (Reader *reader, GString *to, GError **error)
{
  gsize had = to->len;
  g_string_set_size (to, had + READ_SIZE);
  int got = gzread (reader->file, to->str + had, READ_SIZE);
  int errnum = errno;
  g_string_set_size (to, had + MAX (got, 0));

  int code = Z_OK;
  gzerror (reader->file, &code);
  if (code == Z_OK)
    return got;
  if (code == Z_ERRNO)
    stoker_fail_errno (error, reader->path, "cannot read", errnum);
  else
    stoker_fail (error, STOKER_ERROR_DAMAGED, reader->path, "the gzip data is %s",
                 code == Z_BUF_ERROR ? "cut short" : "damaged");
  return -1;
}

static gboolean
decode (Reader *reader, gboolean at_end, GError **error)
{
  gsize used = 0;
  gsize length = 0;
  g_autofree char *text = g_convert_with_iconv (reader->undecoded->str, (gssize)reader->undecoded->len,
                                                reader->utf16, at_end ? NULL : &used, &length, NULL);
  if (!text)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, reader->path, "begins as UTF-16, but does not go on so");
  g_string_erase (reader->undecoded, 0, (gssize)used);
  g_string_append_len (reader->text, text, (gssize)length);
  return TRUE;
}

/* Takes over @fd, which is -1 if it could not be opened, and reads the first piece. */
static gboolean
start_reading (Reader *reader, int fd, GError **error)
{
  if (fd < 0 || !(reader->file = gzdopen (fd, "rb"))) {
    stoker_fail_errno (error, reader->path, "cannot read", errno);
    stoker_close (&fd);
    return FALSE;
  }
  reader->undecoded = g_string_new (NULL);
  reader->text = g_string_new (NULL);
  if (read_more (reader, reader->text, error) < 0)
    return FALSE;
  gboolean little = g_str_has_prefix (reader->text->str, "\xff\xfe");
  if (!little && !g_str_has_prefix (reader->text->str, "\xfe\xff"))
    return TRUE;

  GIConv converter = g_iconv_open ("UTF-8", little ? "UTF-16LE" : "UTF-16BE");
  if (converter == (GIConv)-1)
    return stoker_fail_errno (error, reader->path, "cannot convert from UTF-16", errno);
  reader->utf16 = converter;
  g_string_append_len (reader->undecoded, reader->text->str, (gssize)reader->text->len);
  g_string_truncate (reader->text, 0);
  return decode (reader, FALSE, error);
}

/* Adds the next piece to the text. Returns 0 at the end of the file, and -1 on failure. */
static int
read_text (Reader *reader, GError **error)
{
  int got = read_more (reader, reader->utf16 ? reader->undecoded : reader->text, error);
  return got >= 0 && reader->utf16 && !decode (reader, got == 0, error) ? -1 : got;
}

/* Any line may begin with one, because files that were joined have a BOM at each seam. */
static gsize
bom_length (const char *line)
{
  return line[0] == '\xef' && line[1] == '\xbb' && line[2] == '\xbf' ? 3 : 0;
}

static gboolean
visit_whole_lines (Reader *reader, GError **error)
{
  char *line = reader->text->str;
  const char *end = line + reader->text->len;
  while (line < end) {
    line += reader->after_return && *line == '\n';
    reader->after_return = FALSE;
    char *stop = line + reader->scanned;
    while (*stop && *stop != '\n' && *stop != '\r')
      stop++;
    if (stop < end && !*stop)
      return stoker_fail (error, STOKER_ERROR_DAMAGED, reader->path,
                          "not a text file: line %" G_GUINT64_FORMAT " has a NUL byte", reader->lines + 1);
    if ((gsize)(stop - line) > reader->max_line)
      return stoker_fail (error, STOKER_ERROR_DAMAGED, reader->path,
                          "line %" G_GUINT64_FORMAT " is longer than %zu bytes; %s", reader->lines + 1,
                          reader->max_line, reader->advice);
    reader->scanned = stop == end ? (gsize)(stop - line) : 0;
    if (stop == end)
      break;

    reader->after_return = *stop == '\r';
    *stop = '\0';
    if (!reader->visit (line + bom_length (line), ++reader->lines, reader->data, error))
      return FALSE;
    line = stop + 1;
  }
  g_string_erase (reader->text, 0, line - reader->text->str);
  return TRUE;
}

/* The last line of a file needs no line end. */
static gboolean
visit_last_lines (Reader *reader, GError **error)
{
  if (!visit_whole_lines (reader, error))
    return FALSE;
  if (reader->text->len)
    g_string_append_c (reader->text, '\n');
  return visit_whole_lines (reader, error);
}

gboolean
stoker_lines_visit (const char *path, gsize max_line, const char *advice, StokerLineVisitor visit, void *data,
                    GError **error)
{
  g_auto (Reader) reader = {
    .path = path, .max_line = max_line, .advice = advice, .visit = visit, .data = data
  };
  if (!start_reading (&reader, open (path, O_RDONLY | O_CLOEXEC), error))
    return FALSE;

  for (int got = 1; got > 0;)
    if (!visit_whole_lines (&reader, error) || (got = read_text (&reader, error)) < 0)
      return FALSE;
  return visit_last_lines (&reader, error);
}

static gboolean
add_line (char *line, guint64 number, void *lines, GError **error)
{
  g_strv_builder_add (lines, line);
  return TRUE;
}

GStrv
stoker_lines_read (const char *path, gsize limit, GError **error)
{
  g_autoptr (GStrvBuilder) lines = g_strv_builder_new ();
  g_auto (Reader) reader = { .path = path, .max_line = G_MAXSIZE, .visit = add_line, .data = lines };
  int fd = g_str_equal (path, "-") ? dup (STDIN_FILENO) : open (path, O_RDONLY | O_CLOEXEC);
  int got = start_reading (&reader, fd, error) ? 1 : -1;
  while (got > 0 && reader.text->len <= limit)
    got = read_text (&reader, error);
  if (got > 0)
    stoker_fail (error, STOKER_ERROR_FAILED, path, "larger than the limit of %zu MiB",
                 (gsize)(limit / STOKER_MIB));
  if (got != 0)
    return NULL;

  const GString *text = reader.text;
  if (strlen (text->str) < text->len)
    for (const char *line = text->str; line < text->str + text->len; line += strlen (line) + 1)
      g_strv_builder_add (lines, line + bom_length (line));
  else if (!visit_last_lines (&reader, error))
    return NULL;
  return g_strv_builder_end (lines);
}
