#include "tools/cli/store/store.h"

static json_t *
describe_tensor (const StokerSnapshot *snapshot, const StokerTensor *tensor)
{
  json_t *shape = json_array ();
  for (guint i = 0; i < tensor->ndim; i++)
    json_array_append_new (shape, json_integer ((json_int_t)tensor->shape[i]));
  StokerStorage storage = stoker_snapshot_storage (snapshot, tensor);
  g_autofree char *block = storage.block ? g_strconcat ("blocks/", storage.block, NULL) : NULL;
  return json_pack ("{sssssosIsIsIss?}", "name", tensor->name, "dtype", stoker_dtype_name (tensor->dtype),
                    "shape", shape, "bytes", (json_int_t)stoker_tensor_bytes (tensor), "deltas",
                    (json_int_t)storage.deltas, "delta_bytes", (json_int_t)storage.delta_bytes, "block",
                    block);
}

static json_t *
describe_store (StokerStore *store, guint64 generation, GError **error)
{
  g_autofree guint64 *generations = NULL;
  gsize count = 0;
  if (!stoker_store_generations (store, &generations, &count, error))
    return NULL;
  g_autoptr (json_t) listing =
      json_pack ("{snsns[]sis[]}", "generation", "time", "generations", "bytes", 0, "tensors");
  for (gsize i = 0; i < count; i++)
    json_array_append_new (json_object_get (listing, "generations"),
                           json_integer ((json_int_t)generations[i]));
  if (!count && !generation)
    return g_steal_pointer (&listing);

  g_autoptr (StokerSnapshot) snapshot =
      stoker_snapshot_open (store, generation ? generation : generations[count - 1], error);
  if (!snapshot)
    return NULL;
  guint64 bytes = 0;
  const StokerTensor *tensors = stoker_snapshot_tensors (snapshot, &count);
  for (gsize i = 0; i < count; i++) {
    json_array_append_new (json_object_get (listing, "tensors"), describe_tensor (snapshot, &tensors[i]));
    bytes += stoker_tensor_bytes (&tensors[i]);
  }
  json_object_update_new (listing, json_pack ("{sIsIsI}", "generation",
                                              (json_int_t)stoker_snapshot_generation (snapshot), "time",
                                              (json_int_t)(stoker_snapshot_time (snapshot) / STOKER_SECOND),
                                              "bytes", (json_int_t)bytes));
  return g_steal_pointer (&listing);
}

static void
print_heading (const json_t *listing)
{
  time_t seconds = json_integer_value (json_object_get (listing, "time"));
  struct tm local;
  char when[64] = "";
  if (localtime_r (&seconds, &local))
    strftime (when, sizeof when, "%Y-%m-%d %H:%M:%S", &local);
  g_autofree char *all = stoker_cli_store_ranges (json_object_get (listing, "generations"));
  g_autofree char *size = stoker_cli_size (listing, "bytes");
  printf ("generation %lld (the store has %s), committed %s, %s\n",
          json_integer_value (json_object_get (listing, "generation")), all, when, size);
}

/* The name is last, so that no name can upset the columns. */
static void
print_tensors (const json_t *tensors)
{
  printf ("%-11s  %-20s  %10s  %6s  %s\n", "DTYPE", "SHAPE", "SIZE", "DELTAS", "NAME");
  for (gsize i = 0; i < json_array_size (tensors); i++) {
    const json_t *tensor = json_array_get (tensors, i);
    g_autofree char *shape = json_dumps (json_object_get (tensor, "shape"), 0);
    g_autofree char *size = stoker_cli_size (tensor, "bytes"), *name = stoker_cli_text (tensor, "name");
    printf ("%-11s  %-20s  %10s  %6lld  %s\n", json_string_value (json_object_get (tensor, "dtype")), shape,
            size, json_integer_value (json_object_get (tensor, "deltas")), name);
  }
}

int
stoker_cli_ls (char **words)
{
  gboolean as_json = FALSE;
  guint64 generation = 0;
  g_autofree char *path = stoker_cli_store_parse_query ("ls", words, &generation, &as_json);
  if (!path)
    return STOKER_EXIT_USAGE;
  g_autoptr (GError) error = NULL;
  g_autoptr (StokerStore) store = stoker_store_open (path, 0, &error);
  g_autoptr (json_t) listing = store ? describe_store (store, generation, &error) : NULL;
  if (!listing)
    return stoker_cli_report (error);

  if (as_json) {
    stoker_cli_print_json (listing);
  } else if (json_is_null (json_object_get (listing, "generation"))) {
    printf ("the store has no generation yet\n");
  } else {
    print_heading (listing);
    print_tensors (json_object_get (listing, "tensors"));
  }
  return 0;
}
