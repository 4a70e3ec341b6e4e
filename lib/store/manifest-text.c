/* Manifests as JSON. A tensor is an array and not an object, because there may be tens of thousands. */
#include "lib/base/hash.h"
#include "lib/store/manifest.h"

/* A manifest begins with the checksum of all that follows this. */
#define HEAD_FORMAT "{\"checksum\":\"%016" G_GINT64_MODIFIER "x\","
#define HEAD_SIZE 31
#define MAX_SLICE_FILES 64
#define MAX_BYTES ((guint64)1 << 60)

char *
stoker_manifest_path (guint64 generation)
{
  return g_strdup_printf ("manifests/%" G_GUINT64_FORMAT ".json", generation);
}

static gboolean
has_head (const char *text, guint64 id)
{
  char head[HEAD_SIZE + 1];
  g_snprintf (head, sizeof head, HEAD_FORMAT, id);
  return memcmp (text, head, HEAD_SIZE) == 0;
}

/* ---- Writing ---- */

typedef struct {
  GString *text;
  GHashTable *numbers; /* piece -> its index, plus one */
} PieceList;

static void
append_next_count (GString *out, guint64 count)
{
  g_string_append_c (out, ',');
  stoker_json_append_count (out, count);
}

static void
append_piece (GString *out, const StokerPiece *piece)
{
  const StokerDataFile *files = (StokerDataFile *)piece->files->data;
  g_string_append_printf (out, "[\"%s\"", piece->name);
  if (piece->files->len)
    append_next_count (out, piece->row_bytes);
  for (guint first = 0, end = 0; first < piece->files->len; first = end) {
    while (end < piece->files->len && files[end].slice_start == first)
      end++;
    g_string_append_printf (
        out, ",[%" G_GUINT64_FORMAT ",%u]",
        (files[end - 1].start + files[end - 1].size - files[first].start) / piece->row_bytes, end - first);
  }
  g_string_append_c (out, ']');
}

static guint64
number_piece (PieceList *list, const StokerPiece *piece)
{
  gsize number = GPOINTER_TO_SIZE (g_hash_table_lookup (list->numbers, piece));
  if (!number) {
    number = g_hash_table_size (list->numbers) + 1;
    g_hash_table_insert (list->numbers, (void *)piece, GSIZE_TO_POINTER (number));
    g_string_append (list->text, number > 1 ? ",\n" : "\n");
    append_piece (list->text, piece);
  }
  return number - 1;
}

static void
append_entry (GString *out, const StokerEntry *entry, PieceList *pieces)
{
  g_string_append_c (out, '[');
  stoker_json_append_string (out, entry->tensor.name);
  g_string_append_c (out, ',');
  stoker_json_append_string (out, stoker_dtype_name (entry->tensor.dtype));
  g_string_append_c (out, ',');
  stoker_json_append_shape (out, &entry->tensor);
  if (entry->base)
    append_next_count (out, number_piece (pieces, entry->base));
  else
    g_string_append (out, ",null");
  append_next_count (out, entry->base_offset);
  if (entry->delta_count || entry->base_size != stoker_tensor_bytes (&entry->tensor))
    append_next_count (out, entry->base_size);

  for (const StokerDelta *delta = entry->deltas; entry->deltas && delta < entry->deltas + entry->delta_count;
       delta++) {
    g_string_append (out, ",[");
    stoker_json_append_count (out, number_piece (pieces, delta->file));
    append_next_count (out, delta->offset);
    append_next_count (out, delta->size);
    append_next_count (out, delta->frame_count);
    append_next_count (out, delta->row_count);
    g_string_append_printf (out, ",\"%016" G_GINT64_MODIFIER "x\"]", delta->table_sum);
  }
  g_string_append_c (out, ']');
}

GString *
stoker_manifest_format (StokerManifest *manifest)
{
  g_autoptr (GString) piece_text = g_string_new (NULL);
  g_autoptr (GHashTable) numbers = g_hash_table_new (NULL, NULL);
  PieceList pieces = { piece_text, numbers };
  g_autofree char *dumped = manifest->extra_text ? NULL : stoker_json_dump (manifest->extra);
  const char *extra = dumped ? dumped : g_bytes_get_data (manifest->extra_text, NULL);

  GString *out = g_string_new (NULL);
  g_string_printf (
      out,
      HEAD_FORMAT "\"version\":%d,\"generation\":%" G_GUINT64_FORMAT ",\"same_since\":%" G_GUINT64_FORMAT
                  ",\"time\":%" G_GUINT64_FORMAT ",\n\"tensors\":[",
      (guint64)0, STOKER_STORE_VERSION, manifest->generation, manifest->same_since, manifest->time);
  for (guint i = 0; i < manifest->entries->len; i++) {
    g_string_append (out, i ? ",\n" : "\n");
    append_entry (out, manifest->entries->pdata[i], &pieces);
  }
  g_string_append_printf (out, "],\n\"blocks\":[%s],\n\"extra\":%s}\n", piece_text->str, extra);

  manifest->id = stoker_hash (out->str + HEAD_SIZE, out->len - HEAD_SIZE, 0);
  g_autofree char *head = g_strdup_printf (HEAD_FORMAT, manifest->id);
  return g_string_overwrite (out, 0, head);
}

/* ---- Reading ---- */

/* The rows are parsed one at a time, because a tree of them all would take several times what they end up as.
 */
typedef struct {
  StokerIo *io; /* that memory is reserved from; may be NULL */
  const char *path;
  GError *refusal;
} Parser;

/* Of the structures that a row becomes, here and in a snapshot, beside what grows with its text. */
enum { PIECE_COST = 192, ENTRY_COST = 208 };
/* The views of a graph have several names for each number in its description. */
enum { GRAPH_COST_FACTOR = 6 };

static gboolean
reserve (Parser *parser, guint64 bytes)
{
  return !parser->refusal && stoker_io_reserve (parser->io, bytes, parser->path, &parser->refusal);
}

static gboolean
is_frugal (const Parser *parser)
{
  return parser->io && parser->io->ops->reserve;
}

/* Sets @cost to what it has reserved. */
static json_t *
parse_value (Parser *parser, StokerJsonText text, guint64 *cost)
{
  *cost = is_frugal (parser) ? stoker_json_cost (text) : 0;
  if (reserve (parser, *cost))
    return stoker_json_parse_value (text, STOKER_MAX_EXTRA_DEPTH);
  *cost = 0;
  return NULL;
}

static gboolean
count_at (const json_t *array, gsize index, guint64 max, guint64 *count)
{
  return stoker_json_natural (json_array_get (array, index), max, count);
}

static StokerPiece *
parse_piece (Parser *parser, const json_t *row)
{
  const char *name = stoker_json_c_string (json_array_get (row, 0));
  gsize length = json_array_size (row);
  guint64 row_bytes = 0, rows = 0, files = 0;
  if (!name || !stoker_name_generation (name) || strchr (name, '/') || strlen (name) > NAME_MAX)
    return NULL;
  if (length > 1 && (!count_at (row, 1, MAX_BYTES, &row_bytes) || !row_bytes))
    return NULL;

  g_autoptr (StokerPiece) piece = stoker_piece_new (name, row_bytes);
  for (gsize i = 2; i < length; i++) {
    const json_t *slice = json_array_get (row, i);
    if (!count_at (slice, 0, (MAX_BYTES - piece->size) / row_bytes, &rows)
        || !count_at (slice, 1, MIN (rows, MAX_SLICE_FILES), &files) || !files
        || !reserve (parser, 2 * files * sizeof (StokerDataFile)))
      return NULL;
    stoker_piece_add_slice (piece, rows, files);
  }
  return g_steal_pointer (&piece);
}

static StokerPiece *
piece_at (const json_t *array, gsize index, const GPtrArray *pieces)
{
  guint64 number = 0;
  return count_at (array, index, G_MAXUINT, &number) && number < pieces->len ? pieces->pdata[number] : NULL;
}

static gboolean
parse_delta (const json_t *row, const GPtrArray *pieces, StokerEntry *entry)
{
  StokerDelta delta = { .file = piece_at (row, 0, pieces) };
  const char *sum = stoker_json_c_string (json_array_get (row, 5));
  if (!delta.file || delta.file->files->len || !count_at (row, 1, MAX_BYTES, &delta.offset)
      || !count_at (row, 2, MAX_BYTES, &delta.size)
      || !count_at (row, 3, MIN (delta.size, G_MAXINT32), &delta.frame_count) || !delta.frame_count
      || !count_at (row, 4, stoker_tensor_rows (&entry->tensor), &delta.row_count) || !sum
      || !g_ascii_string_to_unsigned (sum, 16, 0, G_MAXUINT64, &delta.table_sum, NULL)
      || !stoker_tensor_bytes (&entry->tensor))
    return FALSE;
  stoker_entry_add_delta (entry, &delta);
  return TRUE;
}

static StokerEntry *
parse_entry (const json_t *row, const GPtrArray *pieces)
{
  guint64 shape[STOKER_MAX_DIMS], offset = 0;
  StokerTensor tensor;
  if (!stoker_json_tensor (stoker_json_c_string (json_array_get (row, 0)), json_array_get (row, 1),
                           json_array_get (row, 2), shape, &tensor, NULL))
    return NULL;

  guint64 base_size = stoker_tensor_bytes (&tensor);
  StokerPiece *base = piece_at (row, 3, pieces);
  if (!count_at (row, 4, MAX_BYTES, &offset)
      || (json_array_size (row) > 5 && !count_at (row, 5, base_size, &base_size))
      || (base_size && (!base || offset + base_size > base->size)))
    return NULL;

  g_autoptr (StokerEntry) entry = stoker_entry_new (&tensor, base_size ? base : NULL, offset);
  entry->base_size = base_size;
  for (gsize i = 6; i < json_array_size (row); i++)
    if (!parse_delta (json_array_get (row, i), pieces, entry))
      return NULL;
  return g_steal_pointer (&entry);
}

static gboolean
parse_pieces (Parser *parser, StokerJsonText rows, GPtrArray *pieces)
{
  for (StokerJsonText text; stoker_json_next (&rows, &text);) {
    guint64 cost = 0;
    g_autoptr (json_t) row = parse_value (parser, text, &cost);
    StokerPiece *piece = reserve (parser, PIECE_COST + text.size) ? parse_piece (parser, row) : NULL;
    stoker_io_unreserve (parser->io, cost);
    if (!piece)
      return FALSE;
    g_ptr_array_add (pieces, piece);
  }
  return !rows.size;
}

static gboolean
parse_entries (Parser *parser, StokerJsonText rows, const GPtrArray *pieces, StokerManifest *manifest)
{
  for (StokerJsonText text; stoker_json_next (&rows, &text);) {
    guint64 cost = 0;
    guint count = manifest->entries->len;
    g_autoptr (json_t) row = parse_value (parser, text, &cost);
    StokerEntry *entry = parse_entry (row, pieces);
    stoker_io_unreserve (parser->io, cost);
    if (entry)
      stoker_manifest_put (manifest, entry);
    if (!entry || manifest->entries->len == count
        || !reserve (parser, ENTRY_COST + strlen (entry->tensor.name) + entry->tensor.ndim * sizeof (guint64)
                                 + entry->delta_count * sizeof (StokerDelta)))
      return FALSE;
  }
  return !rows.size;
}

/* A member that is missing is no failure. */
static gboolean
parse_shown_member (Parser *parser, StokerJsonText extra, const char *key, guint cost_factor, json_t *members)
{
  StokerJsonText text;
  guint64 cost = 0;
  return !stoker_json_member (extra, key, &text)
         || (json_object_set_new (members, key, parse_value (parser, text, &cost)) == 0
             && reserve (parser, (cost_factor - 1) * cost));
}

static gboolean
parse_extra (Parser *parser, StokerJsonText text, StokerManifest *manifest)
{
  if (!is_frugal (parser)) {
    json_decref (manifest->extra);
    manifest->extra = stoker_json_parse_value (text, STOKER_MAX_EXTRA_DEPTH);
    return json_is_object (manifest->extra);
  }
  manifest->is_abridged = !parser->io->ops->write && text.size > STOKER_MIB;
  if (!manifest->is_abridged && reserve (parser, text.size))
    manifest->extra_text = g_bytes_new_take (g_strndup (text.at, text.size), text.size + 1);
  return !parser->refusal && *text.at == '{'
         && parse_shown_member (parser, text, "metadata", 1, manifest->extra)
         && parse_shown_member (parser, text, "graph", GRAPH_COST_FACTOR, manifest->extra);
}

/* The members of a manifest: its numbers as a tree, and the rest as text. */
typedef struct {
  json_t *numbers;
  StokerJsonText tensors, blocks, extra;
} Outline;

static gboolean
take_outline (StokerJsonText text, Outline *outline)
{
  enum { LONGEST_WORD = 64, MOST_NUMBERS = 64 };
  if (!stoker_json_enter (&text, '{'))
    return FALSE;
  for (StokerJsonText name, value; stoker_json_next (&text, &name) && stoker_json_next (&text, &value);) {
    g_autoptr (json_t) word = name.size < LONGEST_WORD ? stoker_json_parse_value (name, 0) : NULL;
    const char *key = stoker_json_c_string (word);
    StokerJsonText *place = !g_strcmp0 (key, "tensors")  ? &outline->tensors
                            : !g_strcmp0 (key, "blocks") ? &outline->blocks
                            : !g_strcmp0 (key, "extra")  ? &outline->extra
                                                         : NULL;
    if (place ? place->at != NULL : key && json_object_get (outline->numbers, key))
      return FALSE;
    if (place)
      *place = value;
    else if (key && value.size < LONGEST_WORD && json_object_size (outline->numbers) < MOST_NUMBERS)
      json_object_set_new (outline->numbers, key, stoker_json_parse_value (value, 0));
  }
  return !text.size;
}

static StokerManifest *
parse_body (Parser *parser, Outline *outline)
{
  g_autoptr (StokerManifest) manifest = stoker_manifest_new (0);
  g_autoptr (GPtrArray) pieces = g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_piece_unref);
  const json_t *numbers = outline->numbers;
  gboolean is_sound = stoker_json_natural (json_object_get (numbers, "generation"), STOKER_MAX_GENERATION,
                                           &manifest->generation)
                      && stoker_json_natural (json_object_get (numbers, "same_since"), manifest->generation,
                                              &manifest->same_since)
                      && stoker_json_natural (json_object_get (numbers, "time"), G_MAXINT64, &manifest->time)
                      && stoker_json_enter (&outline->blocks, '[')
                      && stoker_json_enter (&outline->tensors, '[') && outline->extra.at
                      && parse_extra (parser, outline->extra, manifest)
                      && parse_pieces (parser, outline->blocks, pieces)
                      && parse_entries (parser, outline->tensors, pieces, manifest);
  return is_sound ? g_steal_pointer (&manifest) : NULL;
}

gboolean
stoker_check_version (const json_t *object, const char *subject, GError **error)
{
  guint64 version = 0;
  if (!stoker_json_natural (json_object_get (object, "version"), G_MAXINT64, &version) || !version)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "names no format version");
  return version <= STOKER_STORE_VERSION
         || stoker_fail (error, STOKER_ERROR_UNSUPPORTED, subject,
                         "format version %" G_GUINT64_FORMAT
                         " is newer than this release reads (%d); upgrade Stoker",
                         version, STOKER_STORE_VERSION);
}

static StokerManifest *
parse (Parser *parser, const char *text, gsize size, const char *subject, GError **error)
{
  g_autoptr (json_t) numbers = json_object ();
  Outline outline = { .numbers = numbers };
  if (!take_outline ((StokerJsonText){ text, size }, &outline)) {
    stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "no JSON object, or one that is cut short");
    return NULL;
  }
  if (!stoker_check_version (numbers, subject, error))
    return NULL;

  guint64 id = size > HEAD_SIZE ? stoker_hash (text + HEAD_SIZE, size - HEAD_SIZE, 0) : 0;
  if (size <= HEAD_SIZE || !has_head (text, id)) {
    stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "the manifest fails its checksum");
    return NULL;
  }
  StokerManifest *manifest = parse_body (parser, &outline);
  if (manifest)
    manifest->id = id;
  else if (parser->refusal)
    g_propagate_error (error, g_steal_pointer (&parser->refusal));
  else
    stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "the manifest is malformed");
  return manifest;
}

StokerManifest *
stoker_manifest_parse (const char *text, gsize size, const char *subject, GError **error)
{
  return parse (&(Parser){ 0 }, text, size, subject, error);
}

StokerManifest *
stoker_manifest_load (StokerIo *io, guint64 generation, GError **error)
{
  gsize size = 0;
  g_autofree char *path = stoker_manifest_path (generation);
  g_autofree char *subject = g_build_filename (io->name, path, NULL);
  g_autofree char *text = stoker_io_load (io, path, STOKER_MAX_MANIFEST, &size, error);
  g_autoptr (StokerManifest) manifest =
      text ? parse (&(Parser){ io, path, NULL }, text, size, subject, error) : NULL;
  g_clear_pointer (&text, g_free);
  stoker_io_unreserve (io, size);
  if (!manifest || manifest->generation == generation)
    return g_steal_pointer (&manifest);
  stoker_fail (error, STOKER_ERROR_DAMAGED, subject, "holds generation %" G_GUINT64_FORMAT,
               manifest->generation);
  return NULL;
}

int
stoker_manifest_is_stored (StokerIo *io, const StokerManifest *manifest)
{
  g_autofree char *path = stoker_manifest_path (manifest->generation);
  void *file = NULL;
  int result = io->ops->open (io, path, STOKER_IO_READ, &file);
  if (result < 0)
    return result == -ENOENT ? 0 : result;
  char head[HEAD_SIZE];
  ssize_t got = io->ops->read (io, file, head, sizeof head, 0);
  io->ops->close (io, file);
  return got < 0 ? (int)got : got == HEAD_SIZE && has_head (head, manifest->id);
}
