#include "cache/source/s3/client/xml.h"

#include <time.h>

#include "lib/base/base.h"

void
stoker_s3_parse_etag (const char *text, char etag[STOKER_S3_ETAG_SIZE])
{
  text += g_str_has_prefix (text, "W/") ? 2 : 0;
  text += *text == '"';
  gsize length = 0;
  while (g_ascii_isgraph (text[length]) && text[length] != '"')
    length++;
  gboolean is_whole = !text[length] || g_str_equal (text + length, "\"");
  g_strlcpy (etag, text, is_whole && length < STOKER_S3_ETAG_SIZE ? length + 1 : 1);
}

gboolean
stoker_s3_parse_time (const char *text, gint64 *seconds)
{
  struct tm fields = { 0 }, zone = { 0 };
  const char *rest = strptime (text, "%Y-%m-%d", &fields);
  if (!rest || !*rest || !strchr ("Tt ", *rest) || !(rest = strptime (rest + 1, "%H:%M:%S", &fields)))
    return FALSE;
  if (*rest == '.')
    rest += 1 + strspn (rest + 1, "0123456789");
  if (*rest && !g_str_equal (rest, "UTC") && (!(rest = strptime (rest, "%z", &zone)) || *rest))
    return FALSE;
  *seconds = timegm (&fields) - zone.tm_gmtoff;
  return TRUE;
}

/* Elements */

/* The document's own element has depth 1, and "" for a parent. Returns FALSE to end the parse. */
typedef gboolean (*Visitor) (const char *name, const char *parent, guint depth, const char *text, void *data);

typedef struct {
  Visitor visit;
  void *data;
  guint depth;
  GString *text; /* since the last tag */
} Parse;

static void
on_start (GMarkupParseContext *context, const char *name, const char **attributes, const char **values,
          void *data, GError **error)
{
  Parse *parse = data;
  parse->depth++;
  g_string_truncate (parse->text, 0);
}

static void
on_text (GMarkupParseContext *context, const char *text, gsize length, void *data, GError **error)
{
  Parse *parse = data;
  g_string_append_len (parse->text, text, (gssize)length);
}

static void
on_end (GMarkupParseContext *context, const char *name, void *data, GError **error)
{
  Parse *parse = data;
  const GSList *above = g_markup_parse_context_get_element_stack (context)->next;
  if (!parse->visit (name, above ? above->data : "", parse->depth--, parse->text->str, parse->data))
    g_set_error_literal (error, STOKER_ERROR, STOKER_ERROR_FAILED, "ended");
  g_string_truncate (parse->text, 0);
}

/* Visits each element at its end. Returns FALSE if what there is of the document is malformed. */
static gboolean
visit_elements (const GString *xml, Visitor visit, void *data)
{
  static const GMarkupParser parser = { .start_element = on_start, .end_element = on_end, .text = on_text };
  g_autoptr (GString) text = g_string_new (NULL);
  Parse parse = { visit, data, 0, text };
  g_autoptr (GMarkupParseContext) context =
      g_markup_parse_context_new (&parser, G_MARKUP_TREAT_CDATA_AS_TEXT, &parse, NULL);
  gsize start = g_str_has_prefix (xml->str, "\xef\xbb\xbf") ? 3 : 0;
  return !memchr (xml->str, '\0', xml->len)
         && g_markup_parse_context_parse (context, xml->str + start, (gssize)(xml->len - start), NULL);
}

typedef struct {
  const char *name;
  char *text;
} Search;

static gboolean
visit_sought (const char *name, const char *parent, guint depth, const char *text, void *data)
{
  Search *search = data;
  if (!search->text && g_str_equal (name, search->name))
    search->text = g_strstrip (g_strdup (text));
  return !search->text;
}

char *
stoker_s3_xml_find (const GString *xml, const char *name)
{
  Search search = { name, NULL };
  visit_elements (xml, visit_sought, &search);
  return search.text;
}

/* Pages */

typedef struct {
  StokerS3Page *page;
  StokerS3Item item;
  gboolean has_size, is_encoded, is_truncated, is_whole;
} Reading;

static gboolean
read_property (Reading *reading, const char *name, const char *text)
{
  StokerS3Item *item = &reading->item;
  if (g_str_equal (name, "Key") && !item->key)
    item->key = g_strdup (text);
  else if (g_str_equal (name, "Size"))
    reading->has_size = g_ascii_string_to_unsigned (text, 10, 0, G_MAXINT64, &item->object.size, NULL);
  else if (g_str_equal (name, "ETag"))
    stoker_s3_parse_etag (text, item->object.etag);
  else if (g_str_equal (name, "LastModified"))
    stoker_s3_parse_time (text, &item->object.mtime);
  return TRUE;
}

static gboolean
visit_page (const char *name, const char *parent, guint depth, const char *text, void *data)
{
  Reading *reading = data;
  StokerS3Page *page = reading->page;
  if (depth == 3 && g_str_equal (parent, "Contents"))
    return read_property (reading, name, text);
  if (depth == 3 && g_str_equal (parent, "CommonPrefixes") && g_str_equal (name, "Prefix"))
    g_ptr_array_add (page->prefixes, g_strdup (text));
  if (depth == 1)
    return reading->is_whole = g_str_equal (name, "ListBucketResult");
  if (depth != 2)
    return TRUE;

  if (g_str_equal (name, "Contents")) {
    if (!reading->item.key || !reading->has_size)
      return FALSE;
    g_array_append_val (page->items, reading->item);
    reading->item = (StokerS3Item){ 0 };
    reading->has_size = FALSE;
  } else if (g_str_equal (name, "NextContinuationToken") && *text && !page->token) {
    page->token = g_strdup (text);
  } else if (g_str_equal (name, "IsTruncated")) {
    reading->is_truncated = !g_ascii_strcasecmp (text, "true");
  } else if (g_str_equal (name, "EncodingType")) {
    reading->is_encoded = g_str_equal (text, "url");
  }
  return TRUE;
}

/* S3 encodes as a form does, with a plus for a space. Returns FALSE for a key with a NUL. */
static gboolean
decode_key (char *key)
{
  char *to = key;
  for (const char *from = key; *from; from++, to++) {
    if (*from == '%' && g_ascii_isxdigit (from[1]) && g_ascii_isxdigit (from[2])) {
      *to = (char)(g_ascii_xdigit_value (from[1]) * 16 + g_ascii_xdigit_value (from[2]));
      from += 2;
      if (!*to)
        return FALSE;
    } else {
      *to = (char)(*from == '+' ? ' ' : *from);
    }
  }
  *to = '\0';
  return TRUE;
}

static void
decode_page (StokerS3Page *page)
{
  guint count = page->items->len + page->prefixes->len;
  for (guint i = page->items->len; i-- > 0;)
    if (!decode_key (g_array_index (page->items, StokerS3Item, i).key))
      g_array_remove_index (page->items, i);
  for (guint i = page->prefixes->len; i-- > 0;)
    if (!decode_key (page->prefixes->pdata[i]))
      g_ptr_array_remove_index (page->prefixes, i);
  page->with_nul = count - page->items->len - page->prefixes->len;
}

static void
clear_item (void *item)
{
  g_free (((StokerS3Item *)item)->key);
}

void
stoker_s3_page_free (StokerS3Page *page)
{
  g_array_free (page->items, TRUE);
  g_ptr_array_free (page->prefixes, TRUE);
  g_free (page->token);
  g_free (page);
}

int
stoker_s3_parse_page (const GString *xml, StokerS3Page **page)
{
  g_autoptr (StokerS3Page) parsed = g_new0 (StokerS3Page, 1);
  parsed->items = g_array_new (FALSE, FALSE, sizeof (StokerS3Item));
  g_array_set_clear_func (parsed->items, clear_item);
  parsed->prefixes = g_ptr_array_new_with_free_func (g_free);

  Reading reading = { .page = parsed };
  gboolean is_sound = visit_elements (xml, visit_page, &reading);
  g_free (reading.item.key);
  if (!is_sound || (reading.is_whole && reading.is_truncated && !parsed->token))
    return -EPROTO;
  if (!reading.is_whole)
    return -EAGAIN;
  if (!reading.is_truncated)
    g_clear_pointer (&parsed->token, g_free);
  if (reading.is_encoded)
    decode_page (parsed);
  *page = g_steal_pointer (&parsed);
  return 0;
}
