#include "lib/store/block-text.h"

#include "lib/store/cast.h"

#define BLANKS " \t\r\n"

gboolean
stoker_attribute_type_parse (const char *text, StokerItemType *type)
{
  guint64 width = 0;
  gboolean big_endian = *text == '>';
  text += *text && strchr ("<>=|", *text);
  if (!g_ascii_isalpha (*text) || !g_ascii_string_to_unsigned (text + 1, 10, 1, 99999, &width, NULL))
    return FALSE;
  *type = (StokerItemType){ big_endian, *text == 'a' ? 'S' : *text, .width = width };
  g_snprintf (type->text, sizeof type->text, "%c%c%u", big_endian ? '>' : '<', *text, type->width);
  return TRUE;
}

gboolean
stoker_item_type_parse (const char *text, StokerItemType *type)
{
  return stoker_attribute_type_parse (text, type) && strchr ("biufcS", type->text[1]) && type->width <= 16;
}

guint32
stoker_byte_sum (const void *data, gsize size)
{
  /* Even and odd bytes add up in 16-bit lanes, which 128 rounds cannot overflow. */
  typedef guint16 Lanes __attribute__ ((vector_size (16)));
  const guint8 *bytes = data;
  guint32 sum = 0;
  for (; size >= 128 * sizeof (Lanes); size -= 128 * sizeof (Lanes)) {
    Lanes total = { 0 }, next;
    for (int i = 0; i < 128; i++, bytes += sizeof next) {
      memcpy (&next, bytes, sizeof next);
      total += (next & 0xff) + (next >> 8);
    }
    for (int i = 0; i < 8; i++)
      sum += total[i];
  }
  while (size--)
    sum += *bytes++;
  return sum;
}

/* ---- header ---- */

GString *
stoker_block_header_format (const StokerBlockHeader *header)
{
  GString *text = g_string_new (NULL);
  g_string_printf (text, "DTYPE: %s\nNMEMB: %" G_GUINT64_FORMAT "\nNFILE: %u\n", header->type.text,
                   header->nmemb, header->files->len);
  for (guint i = 0; i < header->files->len; i++) {
    const StokerBlockFile *file = &g_array_index (header->files, StokerBlockFile, i);
    guint32 folded = (file->sum & 0xffff) + (file->sum >> 16);
    g_string_append_printf (text, "%06X: %" G_GUINT64_FORMAT " : %u : %u\n", i, file->rows, file->sum,
                            (folded & 0xffff) + (folded >> 16));
  }
  return text;
}

static const char *
skip_byte_order_mark (const char *text)
{
  return g_str_has_prefix (text, "\xef\xbb\xbf") ? text + 3 : text;
}

static gboolean
take_text (const char **at, const char *text)
{
  *at += strspn (*at, BLANKS);
  if (strncmp (*at, text, strlen (text)) != 0)
    return FALSE;
  *at += strlen (text);
  return TRUE;
}

static gboolean
take_number (const char **at, guint base, guint64 max, guint64 *number)
{
  const char *start = *at + strspn (*at, BLANKS);
  if (!g_ascii_isxdigit (*start))
    return FALSE;
  *number = g_ascii_strtoull (start, (char **)at, base);
  return *at > start && *number <= max;
}

static char *
take_word (const char **at)
{
  const char *start = *at + strspn (*at, " \t");
  *at = start + strcspn (start, BLANKS);
  return g_strndup (start, *at - start);
}

static gboolean
take_type (const char **at, gboolean of_attribute, StokerItemType *type)
{
  g_autofree char *word = take_word (at);
  return (of_attribute ? stoker_attribute_type_parse : stoker_item_type_parse) (word, type);
}

gboolean
stoker_block_header_parse (const char *text, StokerBlockHeader *header, const char *subject, GError **error)
{
  const char *at = skip_byte_order_mark (text);
  guint64 count = 0;
  if (!take_text (&at, "DTYPE:") || !take_type (&at, FALSE, &header->type) || !take_text (&at, "NMEMB:")
      || !take_number (&at, 10, (guint64)1 << 56, &header->nmemb) || !take_text (&at, "NFILE:")
      || !take_number (&at, 10, G_MAXINT64, &count))
    return stoker_fail (error, STOKER_ERROR_DAMAGED, subject,
                        "no bigfile header: it must begin with a known DTYPE, NMEMB and NFILE");
  if (count > STOKER_MAX_BLOCK_FILES)
    return stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject, "more than %d data files",
                        STOKER_MAX_BLOCK_FILES);

  if (count > strlen (at) / strlen ("0:0:0:0"))
    return stoker_fail (error, STOKER_ERROR_DAMAGED, subject,
                        "the line of a data file is missing or malformed");

  /* Upstream takes the lines in any order. */
  g_autofree gboolean *seen = g_new0 (gboolean, count + 1);
  guint64 rows_left = ((guint64)1 << 56) / MAX (header->nmemb, 1);
  g_array_set_size (header->files, count);
  for (guint64 i = 0; i < count; i++) {
    guint64 number = 0, rows = 0, sum = 0, folded = 0;
    if (!take_number (&at, 16, count - 1, &number) || seen[number] || !take_text (&at, ":")
        || !take_number (&at, 10, rows_left, &rows) || !take_text (&at, ":")
        || !take_number (&at, 10, G_MAXUINT32, &sum) || !take_text (&at, ":")
        || !take_number (&at, 10, G_MAXUINT32, &folded))
      return stoker_fail (error, STOKER_ERROR_DAMAGED, subject,
                          "the line of data file %" G_GUINT64_FORMAT " is missing or malformed", i);
    seen[number] = TRUE;
    rows_left -= rows;
    g_array_index (header->files, StokerBlockFile, number) = (StokerBlockFile){ rows, sum };
  }
  return TRUE;
}

/* ---- Attributes ---- */

static void
clear_attribute (void *data)
{
  StokerAttribute *attribute = data;
  g_free ((char *)attribute->name);
  g_free ((char *)attribute->dtype);
  g_free ((void *)attribute->data);
}

gboolean
stoker_attribute_name_is_valid (const char *name)
{
  return *name && !strpbrk (name, BLANKS) && skip_byte_order_mark (name) == name;
}

GArray *
stoker_attributes_new (void)
{
  GArray *attributes = g_array_new (TRUE, TRUE, sizeof (StokerAttribute));
  g_array_set_clear_func (attributes, clear_attribute);
  return attributes;
}

gboolean
stoker_attributes_find (const GArray *attributes, const char *name, guint *index)
{
  guint low = 0, high = attributes->len;
  while (low < high) {
    guint middle = low + (high - low) / 2;
    if (strcmp (g_array_index (attributes, StokerAttribute, middle).name, name) < 0)
      low = middle + 1;
    else
      high = middle;
  }
  *index = low;
  return low < attributes->len && g_str_equal (g_array_index (attributes, StokerAttribute, low).name, name);
}

void
stoker_attributes_set (GArray *attributes, const char *name, const StokerItemType *type, const void *data,
                       guint64 count)
{
  StokerAttribute attribute = { g_strdup (name), g_strdup (type->text), count,
                                g_memdup2 (data, count * type->width) };
  guint index = 0;
  if (stoker_attributes_find (attributes, attribute.name, &index))
    g_array_remove_index (attributes, index);
  g_array_insert_val (attributes, index, attribute);
}

/* The comment, for people. Upstream needs something after the hex, and reads it up to the end of the line. */
static void
append_humane (GString *text, const StokerAttribute *attribute, const StokerItemType *type)
{
  const char *bytes = attribute->data;
  StokerItemType real;
  stoker_item_type_parse ("f8", &real);
  if (attribute->count * type->width > 128) {
    g_string_append (text, "...");
  } else if (type->kind == 'S') {
    for (gsize i = 0; i < attribute->count * type->width; i++)
      g_string_append_c (text, g_ascii_isprint (bytes[i]) ? bytes[i] : '?');
  } else if (stoker_cast_possible (type, &real)) {
    for (gsize i = 0; i < attribute->count; i++) {
      char digits[G_ASCII_DTOSTR_BUF_SIZE];
      double value = 0;
      stoker_cast (type, bytes + i * type->width, &real, &value, 1);
      g_string_append_printf (text, "%s%s", i ? " " : "",
                              g_ascii_formatd (digits, sizeof digits, "%.15g", value));
    }
  }
}

GString *
stoker_attributes_format (const GArray *attributes)
{
  GString *text = g_string_new (NULL);
  for (guint i = 0; i < attributes->len; i++) {
    const StokerAttribute *attribute = &g_array_index (attributes, StokerAttribute, i);
    const guint8 *bytes = attribute->data;
    StokerItemType type = { 0 };
    stoker_attribute_type_parse (attribute->dtype, &type);
    g_string_append_printf (text, "%s %s %" G_GUINT64_FORMAT " ", attribute->name, type.text,
                            attribute->count);
    for (gsize at = 0; at < attribute->count * type.width; at++) {
      g_string_append_c (text, "0123456789ABCDEF"[bytes[at] >> 4]);
      g_string_append_c (text, "0123456789ABCDEF"[bytes[at] & 15]);
    }
    g_string_append (text, " #HUMANE [ ");
    append_humane (text, attribute, &type);
    g_string_append (text, " ]\n");
  }
  return text;
}

static gboolean
take_attribute (const char **at, GArray *attributes)
{
  g_autofree char *name = take_word (at);
  StokerItemType type;
  guint64 count = 0;
  if (!stoker_attribute_name_is_valid (name) || !take_type (at, TRUE, &type)
      || !take_number (at, 10, STOKER_MAX_BLOCK_TEXT, &count))
    return FALSE;
  /* Upstream writes an attribute of no items, though it cannot read one. */
  if (!count)
    return TRUE;

  g_autofree char *hex = take_word (at);
  if (strlen (hex) != 2 * count * type.width || hex[strspn (hex, "0123456789abcdefABCDEF")])
    return FALSE;
  for (gsize i = 0; i < count * type.width; i++)
    hex[i] = (char)(g_ascii_xdigit_value (hex[2 * i]) << 4 | g_ascii_xdigit_value (hex[2 * i + 1]));
  stoker_attributes_set (attributes, name, &type, hex, count);
  return TRUE;
}

static gboolean
check_count (guint count, const char *subject, GError **error)
{
  return count <= STOKER_MAX_ATTRIBUTES
         || stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject, "more than %d attributes",
                         STOKER_MAX_ATTRIBUTES);
}

gboolean
stoker_attributes_parse (const char *text, GArray *attributes, const char *subject, GError **error)
{
  const char *at = skip_byte_order_mark (text);
  for (guint number = 1; *(at += strspn (at, BLANKS)); number++) {
    if (!check_count (number, subject, error))
      return FALSE;
    if (!take_attribute (&at, attributes))
      return stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "attribute %u is malformed", number);
    at += strcspn (at, "\n");
  }
  return TRUE;
}

gboolean
stoker_attributes_parse_binary (const char *bytes, gsize size, GArray *attributes, const char *subject,
                                GError **error)
{
  struct {
    guint32 count, name_length;
    char dtype[8];
  } head;
  for (gsize at = 0, number = 1; at < size; number++) {
    if (!check_count (number, subject, error))
      return FALSE;
    StokerItemType type;
    gboolean whole = size - at >= sizeof head;
    if (whole) {
      memcpy (&head, bytes + at, sizeof head);
      head.dtype[sizeof head.dtype - 1] = 0;
      at += sizeof head;
    }
    if (!whole || !stoker_attribute_type_parse (head.dtype, &type)
        || head.name_length + (guint64)head.count * type.width > size - at)
      return stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "an attribute is malformed");

    g_autofree char *name = g_strndup (bytes + at, head.name_length);
    if (head.count && stoker_attribute_name_is_valid (name))
      stoker_attributes_set (attributes, name, &type, bytes + at + head.name_length, head.count);
    at += head.name_length + (gsize)head.count * type.width;
  }
  return TRUE;
}
