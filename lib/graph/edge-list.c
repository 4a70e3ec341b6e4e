#include "lib/graph/edge-list.h"

#include "lib/base/base.h"
#include "lib/graph/text-table.h"

typedef enum { END_SOURCE, END_TARGET, END_NONE } End;

typedef struct {
  const char *path;
  StokerTextTable *table;
  GPtrArray *columns; /* the table's, less those that are passed over */
} List;

static StokerTextColumn *
column_at (const List *list, guint at)
{
  return list->columns->pdata[at];
}

/* Lower case letters and digits, without the words that headers add: FromNodeId and from_id are both "from".
 */
static char *
plain_name (const char *name)
{
  static const char *const fillers[] = { "id", "idx", "index", "node", "vertex" };
  GString *plain = g_string_new (NULL);
  for (const char *at = name ? name : ""; *at; at++)
    if (g_ascii_isalnum (*at) || *at & 0x80)
      g_string_append_c (plain, g_ascii_tolower (*at));
  for (gsize i = 0; i < G_N_ELEMENTS (fillers); i++) {
    gsize length = strlen (fillers[i]);
    if (plain->len > length && g_str_has_suffix (plain->str, fillers[i]))
      g_string_truncate (plain, plain->len - length);
    else if (plain->len > length && g_str_has_prefix (plain->str, fillers[i]))
      g_string_erase (plain, 0, (gssize)length);
  }
  return g_string_free (plain, FALSE);
}

static gboolean
is_called (const StokerTextColumn *column, const char *const *names)
{
  g_autofree char *name = plain_name (column->name);
  return g_strv_contains (names, name);
}

/* Returns how many columns have one of @names, and sets @found to such a column. */
static guint
find_called (const List *list, const char *const *names, StokerTextColumn **found)
{
  guint count = 0;
  for (guint i = 0; i < list->columns->len; i++)
    if (is_called (column_at (list, i), names)) {
      *found = column_at (list, i);
      count++;
    }
  return count;
}

/* Both ends must be named, in one of these ways; the first way that fits counts. */
static gboolean
find_named_ends (const List *list, StokerTextColumn *ends[2])
{
  static const char *const ways[][2][8] = {
    { { "source", "src", "from" }, { "target", "dst", "dest", "destination", "to", "tgt", "trg" } },
    { { "head" }, { "tail" } },
    { { "row" }, { "col", "column" } },
    { { "u" }, { "v" } },
    { { "1" }, { "2" } },
  };
  for (gsize i = 0; i < G_N_ELEMENTS (ways); i++)
    if (find_called (list, ways[i][0], &ends[0]) == 1 && find_called (list, ways[i][1], &ends[1]) == 1)
      return TRUE;
  return FALSE;
}

/* A comment is the header only if it has the ends side by side, as "from u to v" has not, and no label, as in
 * "format: src dst". In "tail head", the tail is where an arc starts. */
static void
adopt_remark (const List *list)
{
  static const char *const tail[] = { "tail", NULL };
  GStrv words = list->table->remark;
  StokerTextColumn *ends[2];
  for (guint i = 0; words && words[i]; i++)
    if (g_str_has_suffix (words[i], ":"))
      return;
  for (guint i = 0; words && words[i]; i++)
    column_at (list, i)->name = g_utf8_make_valid (words[i], -1);
  for (guint i = 0; words && words[i + 1]; i++) {
    StokerTextColumn *one = column_at (list, i), *next = column_at (list, i + 1);
    if (find_named_ends (list, ends)
        && ((ends[0] == one && ends[1] == next)
            || (ends[0] == next && ends[1] == one && !is_called (one, tail))))
      return;
  }
  for (guint i = 0; words && words[i]; i++)
    g_clear_pointer (&column_at (list, i)->name, g_free);
}

/* Spreadsheets leave empty columns, and pandas and R put the row numbers first, under no name. */
static void
drop_padding (List *list)
{
  static const char *const no_name[] = { "", "unnamed0", NULL };
  for (guint i = list->columns->len; i-- > 0;) {
    const StokerTextColumn *column = column_at (list, i);
    if (column->blank || (i == 0 && column->name && is_called (column, no_name) && list->columns->len > 2))
      g_ptr_array_remove_index (list->columns, i);
  }
}

static gboolean
rename_columns (List *list, const char *const *names, GError **error)
{
  guint given = g_strv_length ((GStrv)names);
  if (given != list->columns->len)
    drop_padding (list);
  if (given != list->columns->len)
    return stoker_fail (error, STOKER_ERROR_USAGE, list->path, "has %u columns, but --columns names %u",
                        list->columns->len, given);
  for (guint i = given; i-- > 0;) {
    StokerTextColumn *column = column_at (list, i);
    g_free (column->name);
    column->name = g_strstrip (g_utf8_make_valid (names[i], -1));
    if (g_str_equal (column->name, "-") || !*column->name)
      g_ptr_array_remove_index (list->columns, i);
  }
  StokerTextColumn *ends[2];
  return find_named_ends (list, ends)
         || stoker_fail (error, STOKER_ERROR_USAGE, list->path,
                         "--columns must name one source and one target");
}

/* Without names, two columns are the ends. A third is a weight if it alone has fractions. */
static gboolean
find_unnamed_ends (List *list, StokerEdgeShape shape, StokerTextColumn *ends[2], GError **error)
{
  guint width = list->columns->len;
  if (width < 2)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, list->path,
                        "has one column, but an edge has a source and a target");
  ends[END_SOURCE] = column_at (list, 0);
  ends[END_TARGET] = column_at (list, 1);
  if (width == 2)
    return TRUE;

  const StokerTextField *word = &column_at (list, 2)->word;
  if (word->line && g_str_has_prefix (word->text, "{'"))
    return stoker_fail (
        error, STOKER_ERROR_DAMAGED, list->path,
        "line %" G_GUINT64_FORMAT
        " ends in a Python dict; have NetworkX write it with data=False, or as in data=['weight']",
        word->line);
  gboolean has_header = ends[END_SOURCE]->name != NULL;
  if (!has_header && !shape && list->table->rows == 2)
    return stoker_fail (
        error, STOKER_ERROR_DAMAGED, list->path,
        "is ambiguous: its two lines may be two edges, or the sources and the targets of %u; give "
        "--edge-shape 2xE for the latter, or --columns",
        width);
  gboolean rest_are_measures = TRUE;
  for (guint i = 2; i < width; i++)
    rest_are_measures &= column_at (list, i)->real && (has_header || width == 3);
  if (!rest_are_measures || ends[END_SOURCE]->real || ends[END_TARGET]->real)
    return stoker_fail (
        error, STOKER_ERROR_DAMAGED, list->path,
        "is ambiguous: nothing says which of its %u columns are the source and the target; name them "
        "all in a header, or as in --columns source,target,weight (- passes one over)",
        width);
  if (!has_header)
    column_at (list, 2)->name = g_strdup ("edge_weight");
  return TRUE;
}

static StokerGraphArray *
pair_up (const List *list, StokerTextColumn *ends[2], GError **error)
{
  guint64 rows = list->table->rows;
  g_autofree guint32 *pairs = g_new (guint32, 2 * rows);
  for (int end = END_SOURCE; end < END_NONE; end++) {
    if (!stoker_text_column_make_index (ends[end], list->path, "a node id", error))
      return NULL;
    for (guint64 row = 0; row < rows; row++) {
      gint64 id = g_array_index (ends[end]->values, gint64, row);
      if ((guint64)id >= STOKER_GRAPH_MAX_COUNT) {
        stoker_fail (error, STOKER_ERROR_UNSUPPORTED, list->path,
                     "the id %" G_GINT64_FORMAT
                     " is past METIS's 32-bit indices; number the nodes from 0, without gaps",
                     id);
        return NULL;
      }
      pairs[2 * row + end] = (guint32)id;
    }
  }
  return stoker_graph_array_take ("edge_index", list->path, STOKER_DTYPE_U32, rows, 2,
                                  g_steal_pointer (&pairs));
}

static StokerGraphArray *
take_column (const List *list, StokerTextColumn *column, const char *key)
{
  g_autofree char *origin = g_strdup_printf ("%s: %s", list->path, key);
  return stoker_graph_array_take (key, origin, column->real ? STOKER_DTYPE_F64 : STOKER_DTYPE_I64,
                                  list->table->rows, 0, g_array_steal (column->values, NULL));
}

static gboolean
add_attribute (StokerGraphType *type, const List *list, StokerTextColumn *column, GError **error)
{
  static const char *const times[] = { "time", "timestamp", "edgetime", NULL };
  static const char *const weights[] = { "weight", "edgeweight", NULL };
  if (!*column->name)
    return stoker_fail (error, STOKER_ERROR_DAMAGED, list->path,
                        "a column has no name in the header; give --columns");
  if (!stoker_text_column_check (column, list->path, error)) {
    g_autoptr (GError) cause = error ? g_steal_pointer (error) : NULL;
    g_set_error (error, STOKER_ERROR, STOKER_ERROR_DAMAGED,
                 "%s; to leave a column out, call it - in --columns", cause ? cause->message : "");
    return FALSE;
  }
  const char *key = is_called (column, times)     ? "edge_time"
                    : is_called (column, weights) ? "edge_weight"
                                                  : column->name;
  return stoker_graph_add_feature (type, take_column (list, column, key), error);
}

gboolean
stoker_edge_list_read (StokerGraph *graph, StokerGraphOwner owner, const char *path,
                       const char *const *columns, StokerEdgeShape shape, GError **error)
{
  g_autoptr (StokerTextTable) table =
      stoker_text_table_read (path, shape == STOKER_EDGES_2_BY_E, STOKER_GRAPH_MAX_COUNT, error);
  if (!table)
    return FALSE;
  g_autoptr (GPtrArray) kept = g_ptr_array_new ();
  g_ptr_array_extend (kept, table->columns, NULL, NULL);
  List list = { path, table, kept };
  if (!columns) {
    adopt_remark (&list);
    drop_padding (&list);
  } else if (!rename_columns (&list, columns, error)) {
    return FALSE;
  }

  StokerTextColumn *ends[2] = { NULL, NULL };
  if (!find_named_ends (&list, ends) && !find_unnamed_ends (&list, shape, ends, error))
    return FALSE;
  StokerGraphArray *pairs = pair_up (&list, ends, error);
  if (!pairs || !stoker_graph_add (graph, owner, pairs, STOKER_EDGES_E_BY_2, error))
    return FALSE;

  StokerGraphType *type =
      owner.relation ? stoker_graph_type (graph, owner) : stoker_graph_only (graph->edge_types);
  for (guint i = 0; i < kept->len; i++) {
    StokerTextColumn *column = column_at (&list, i);
    if (column != ends[END_SOURCE] && column != ends[END_TARGET]
        && !add_attribute (type, &list, column, error))
      return FALSE;
  }
  return TRUE;
}

/* Puts the parts in the order of the nodes beside them. */
static gboolean
order_by_node (const List *list, StokerTextColumn *nodes, StokerTextColumn *parts, GError **error)
{
  guint64 rows = list->table->rows;
  if (!stoker_text_column_make_index (nodes, list->path, "a node id", error))
    return FALSE;
  g_autofree gint64 *given = g_memdup2 (parts->values->data, rows * sizeof *given);
  gint64 *ordered = memset (parts->values->data, 0xff, rows * sizeof *ordered);
  for (guint64 row = 0; row < rows; row++) {
    guint64 node = g_array_index (nodes->values, gint64, row);
    if (node >= rows || ordered[node] >= 0)
      return stoker_fail (error, STOKER_ERROR_DAMAGED, list->path,
                          "the first column must have each node once, counted from 0, but %" G_GUINT64_FORMAT
                          " is %s",
                          node, node >= rows ? "out of range" : "there twice");
    ordered[node] = given[row];
  }
  return TRUE;
}

StokerGraphArray *
stoker_assignment_list_read (const char *path, GError **error)
{
  g_autoptr (StokerTextTable) table = stoker_text_table_read (path, FALSE, STOKER_GRAPH_MAX_COUNT, error);
  if (!table)
    return NULL;
  g_autoptr (GPtrArray) kept = g_ptr_array_new ();
  g_ptr_array_extend (kept, table->columns, NULL, NULL);
  List list = { path, table, kept };
  if (kept->len > 2)
    drop_padding (&list);
  if (kept->len > 2 || !kept->len) {
    stoker_fail (error, STOKER_ERROR_DAMAGED, path,
                 "has %u columns, but a line has a part, or a node and its part", kept->len);
    return NULL;
  }
  StokerTextColumn *parts = column_at (&list, kept->len - 1);
  gboolean has_nodes = kept->len == 2 && !column_at (&list, 0)->blank;
  if (!stoker_text_column_make_index (parts, path, "a part", error)
      || (has_nodes && !order_by_node (&list, column_at (&list, 0), parts, error)))
    return NULL;
  return stoker_graph_array_take ("an assignment", path, STOKER_DTYPE_I64, table->rows, 0,
                                  g_array_steal (parts->values, NULL));
}
