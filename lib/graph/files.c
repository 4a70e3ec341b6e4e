#include "lib/graph/files.h"

#include "lib/base/base.h"
#include "lib/graph/edge-list.h"

#include <fcntl.h>
#include <sys/stat.h>

#define EDGES "edge_index"

/* An array by its full name, TYPE.KEY or KEY: a tensor of an input, or a text file of edges. */
typedef struct {
  char *name;
  char *origin;
  StokerInput *input; /* NULL for text, which is at @origin */
  gsize index;
} Entry;

typedef struct {
  const char *path;
  const StokerPartitionOptions *options;
  GArray *entries;
  GPtrArray *inputs;
} Finder;

static void
entry_clear (void *data)
{
  Entry *entry = data;
  g_free (entry->name);
  g_free (entry->origin);
}

static void
add_entry (Finder *finder, Entry entry)
{
  g_array_append_val (finder->entries, entry);
}

static StokerInput *
open_input (GPtrArray *inputs, const char *path, GError **error)
{
  StokerInput *input = stoker_input_open ((const char *[]){ path, NULL }, error);
  if (input)
    g_ptr_array_add (inputs, input);
  return input;
}

/* The first bytes of a pipe cannot be looked at, so that is text. */
static gboolean
holds_arrays (const char *path)
{
  struct stat status;
  if (stat (path, &status) < 0 || !S_ISREG (status.st_mode))
    return FALSE;
  char start[10] = "";
  stoker_autofd int fd = open (path, O_RDONLY | O_CLOEXEC);
  gboolean has_start = fd >= 0 && stoker_pread_full (fd, start, sizeof start - 1, 0) > 0;
  return has_start
         && (g_str_has_prefix (start, "\x93NUMPY") || g_str_has_prefix (start, "PK\3\4")
             || g_str_has_prefix (start, "PK\5\6")
             || (start[7] == '\0' && start[8] == '{' && start[6] == '\0'));
}

static void
add_tensors (Finder *finder, StokerInput *input)
{
  gsize count = 0;
  const StokerTensor *tensors = stoker_input_tensors (input, &count);
  for (gsize i = 0; i < count; i++) {
    /* A lone array is the edges, whatever it is called. */
    gboolean lone = count == 1 && !g_str_has_suffix (tensors[i].name, EDGES);
    char *origin =
        count == 1 ? g_strdup (finder->path) : g_strdup_printf ("%s: %s", finder->path, tensors[i].name);
    add_entry (finder, (Entry){ g_strdup (lone ? EDGES : tensors[i].name), origin, input, i });
  }
}

/* Returns the length of [TYPE.]edge_index in the name of a text file of edges, or 0. */
static gsize
edge_list_stem (const char *file)
{
  static const char *const endings[] = { ".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz", NULL };
  const char *key = g_strrstr (file, EDGES);
  g_autofree char *ending = key ? g_ascii_strdown (key + strlen (EDGES), -1) : NULL;
  return key && (key == file || key[-1] == '.') && g_strv_contains (endings, ending)
             ? key + strlen (EDGES) - file
             : 0;
}

static int
compare_names (const void *a, const void *b)
{
  return strcmp (*(char *const *)a, *(char *const *)b);
}

static gboolean
add_directory (Finder *finder, GError **error)
{
  g_autoptr (GDir) directory = g_dir_open (finder->path, 0, NULL);
  if (!directory)
    return stoker_fail_errno (error, finder->path, "cannot list", errno);
  g_autoptr (GPtrArray) files = g_ptr_array_new_with_free_func (g_free);
  for (const char *file = NULL; (file = g_dir_read_name (directory));)
    if (!g_str_has_prefix (file, "._")) /* what macOS leaves beside each file */
      g_ptr_array_add (files, g_strdup (file));
  g_ptr_array_sort (files, compare_names);

  for (guint i = 0; i < files->len; i++) {
    const char *file = files->pdata[i];
    g_autofree char *path = g_build_filename (finder->path, file, NULL);
    const char *ending = strrchr (file, '.');
    gboolean is_array = ending && ending > file && g_ascii_strcasecmp (ending, ".npy") == 0;
    gsize stem = is_array ? (gsize)(ending - file) : edge_list_stem (file);
    StokerInput *input = is_array ? open_input (finder->inputs, path, error) : NULL;
    gsize count = 0;
    if (is_array && !input)
      return FALSE;
    if (input && (stoker_input_tensors (input, &count), count != 1))
      return stoker_fail (error, STOKER_ERROR_DAMAGED, path,
                          "holds %zu arrays, though its name is that of one", count);
    if (stem)
      add_entry (finder, (Entry){ g_strndup (file, stem), g_steal_pointer (&path), input, 0 });
  }
  return TRUE;
}

static gboolean
add_to_graph (StokerGraph *graph, const Entry *entry, const StokerPartitionOptions *options, GError **error)
{
  if (!g_utf8_validate (entry->name, -1, NULL))
    return stoker_fail (error, STOKER_ERROR_DAMAGED, entry->origin, "the name is not UTF-8");
  const char *dot = graph->heterogeneous ? strrchr (entry->name, '.') : NULL;
  const char *key = dot ? dot + 1 : entry->name;
  g_autofree char *type = dot ? g_strndup (entry->name, dot - entry->name) : NULL;
  g_auto (GStrv) words = g_strsplit (type ? type : "", "__", -1);
  guint n_words = g_strv_length (words);
  if (dot && n_words != 3 && g_str_equal (key, EDGES))
    return stoker_fail (error, STOKER_ERROR_DAMAGED, entry->origin,
                        "'%s' is %s edge type, which is written SOURCE__RELATION__TARGET", type,
                        n_words > 3 ? "ambiguous as an" : "no");

  StokerGraphOwner owner = n_words == 3 ? (StokerGraphOwner){ words[0], words[1], words[2] }
                                        : (StokerGraphOwner){ .source = type };
  if (!entry->input)
    return stoker_edge_list_read (graph, owner, entry->origin, options->columns, options->edge_shape, error);
  StokerGraphArray *array = stoker_graph_array_in_file (entry->input, entry->index, key, entry->origin);
  return stoker_graph_add (graph, owner, array, options->edge_shape, error);
}

static StokerGraph *
make_graph (Finder *finder, GError **error)
{
  gboolean bare = FALSE;
  gboolean typed = FALSE;
  gboolean text = FALSE;
  for (guint i = 0; i < finder->entries->len; i++) {
    const Entry *entry = &g_array_index (finder->entries, Entry, i);
    bare |= g_str_equal (entry->name, EDGES);
    typed |= g_str_has_suffix (entry->name, "." EDGES);
    text |= !entry->input;
  }
  if (bare == typed) {
    stoker_fail (error, STOKER_ERROR_DAMAGED, finder->path,
                 "has %s " EDGES " %s SOURCE__RELATION__TARGET." EDGES "%s", bare ? "both an" : "neither an",
                 bare ? "and a" : "nor a", bare ? ", so it is ambiguous" : "");
    return NULL;
  }
  if (finder->options->columns && !text) {
    stoker_fail (error, STOKER_ERROR_USAGE, finder->path,
                 "has no text list of edges for --columns to describe");
    return NULL;
  }

  g_autoptr (StokerGraph) graph = stoker_graph_new (finder->path, typed);
  g_ptr_array_extend_and_steal (graph->inputs, g_steal_pointer (&finder->inputs));
  for (guint i = 0; i < finder->entries->len; i++)
    if (!add_to_graph (graph, &g_array_index (finder->entries, Entry, i), finder->options, error))
      return NULL;
  return g_steal_pointer (&graph);
}

static void
finder_clear (Finder *finder)
{
  g_array_unref (finder->entries);
  g_clear_pointer (&finder->inputs, g_ptr_array_unref);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC (Finder, finder_clear)

static StokerGraph *
find_graph (const char *path, const StokerPartitionOptions *options, GError **error)
{
  g_auto (Finder) finder = { path, options, g_array_new (FALSE, FALSE, sizeof (Entry)),
                             g_ptr_array_new_with_free_func ((GDestroyNotify)stoker_input_free) };
  g_array_set_clear_func (finder.entries, entry_clear);
  g_autofree char *marker = g_build_filename (path, STOKER_STORE_MARKER, NULL);
  if (holds_arrays (path) || g_file_test (marker, G_FILE_TEST_EXISTS)) {
    StokerInput *input = open_input (finder.inputs, path, error);
    if (!input)
      return NULL;
    if (stoker_graph_record_version (json_object_get (stoker_input_extra (input), STOKER_GRAPH_MEMBER))
        && !holds_arrays (path))
      return stoker_graph_reopen (path, g_ptr_array_steal_index (finder.inputs, 0), error);
    add_tensors (&finder, input);
  } else if (!g_file_test (path, G_FILE_TEST_IS_DIR)) {
    add_entry (&finder, (Entry){ g_strdup (EDGES), g_strdup (g_str_equal (path, "-") ? "/dev/stdin" : path),
                                 NULL, 0 });
  } else if (!add_directory (&finder, error)) {
    return NULL;
  }
  return make_graph (&finder, error);
}

static StokerGraphArray *
open_assignment (StokerGraph *graph, const char *path, GError **error)
{
  if (!holds_arrays (path))
    return stoker_assignment_list_read (path, error);
  StokerInput *input = open_input (graph->inputs, path, error);
  gsize count = 0;
  if (input && (stoker_input_tensors (input, &count), count != 1))
    stoker_fail (error, STOKER_ERROR_DAMAGED, path, "holds %zu arrays, but an assignment is one", count);
  return count == 1 ? stoker_graph_array_in_file (input, 0, "an assignment", path) : NULL;
}

static gboolean
add_assignment (StokerGraph *graph, const char *text, GError **error)
{
  const char *equals =
      graph->heterogeneous && !g_file_test (text, G_FILE_TEST_EXISTS) ? strchr (text, '=') : NULL;
  g_autofree char *type = equals ? g_strndup (text, equals - text) : NULL;
  StokerGraphArray *array = open_assignment (graph, equals ? equals + 1 : text, error);
  return array && stoker_graph_add_assignment (graph, type, array, error);
}

static gboolean
set_node_count (StokerGraph *graph, gint64 count, GError **error)
{
  if (graph->heterogeneous)
    return stoker_fail (error, STOKER_ERROR_USAGE, "--nodes",
                        "is for a graph without types; save a TYPE.num_nodes instead");
  if (stoker_graph_only (graph->node_types)->counted_by)
    return stoker_fail (error, STOKER_ERROR_USAGE, "--nodes",
                        "a partitioned store knows its own number of nodes");
  StokerGraphArray *array = stoker_graph_array_take ("num_nodes", "--nodes", STOKER_DTYPE_I64, 1, 0,
                                                     g_memdup2 (&count, sizeof count));
  return stoker_graph_add (graph, (StokerGraphOwner){ 0 }, array, STOKER_EDGES_UNSAID, error);
}

StokerGraph *
stoker_graph_open (const char *path, const StokerPartitionOptions *options, GError **error)
{
  g_autoptr (StokerGraph) graph = find_graph (path, options, error);
  if (!graph || !stoker_graph_order_types (graph, options->type_order, error)
      || (options->nodes >= 0 && !set_node_count (graph, options->nodes, error)))
    return NULL;
  for (const char *const *text = options->assignments; text && *text; text++)
    if (!add_assignment (graph, *text, error))
      return NULL;
  return g_steal_pointer (&graph);
}
