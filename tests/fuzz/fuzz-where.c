/* The parser of a scan's conditions, and the programs that it builds. */
#include "lib/scan/where.h"
#include "tests/fuzz/fuzz.h"

#define ROWS (STOKER_LANES + 3)
#define WIDEST_ROW 24

int
LLVMFuzzerTestOneInput (const uint8_t *data, size_t size)
{
  static const guint64 grid[] = { 2, 3 }, none[] = { 0 };
  static const StokerColumn columns[] = {
    { "x", "F32", 0, NULL, 4 },  { "y", "F64", 0, NULL, 8 },     { "n", "I64", 0, NULL, 8 },
    { "u", "U64", 0, NULL, 8 },  { "b", "BOOL", 0, NULL, 1 },    { "h", "F16", 0, NULL, 2 },
    { "g", "I32", 2, grid, 24 }, { "e", "F8_E4M3", 1, none, 0 }, { "c `", "C64", 0, NULL, 8 },
  };
  g_autofree char *text = g_strndup ((const char *)data, size);
  g_autoptr (GError) error = NULL;
  g_autoptr (StokerProgram) program =
      stoker_where_parse (text ? text : "", columns, G_N_ELEMENTS (columns), &error);
  if (!program) {
    g_assert_cmpint (error->code, ==, STOKER_ERROR_USAGE);
    g_assert_true (g_utf8_validate (error->message, -1, NULL));
    return 0;
  }

  /* The values at which integer arithmetic traps, if it does. Every column ends where the buffer does. */
  static const gint64 edges[] = { 0, -1, G_MININT64, G_MAXINT64, 1 };
  static gint64 items[ROWS * WIDEST_ROW / sizeof (gint64)];
  for (gsize i = 0; i < G_N_ELEMENTS (items); i++)
    items[i] = edges[i % G_N_ELEMENTS (edges)];
  guint8 *starts[G_N_ELEMENTS (columns)];
  for (gsize i = 0; i < G_N_ELEMENTS (columns); i++)
    starts[i] = (guint8 *)items + sizeof items - ROWS * columns[i].row_bytes;

  /* A row's outcome is 0 or 1, and the same in a full block as in a short one. */
  g_autoptr (StokerRunner) runner = stoker_runner_new (program);
  guint8 full[STOKER_LANES];
  memcpy (full, stoker_runner_run (runner, starts, ROWS - STOKER_LANES, STOKER_LANES), sizeof full);
  const guint8 *tail = stoker_runner_run (runner, starts, ROWS - 7, 7);
  g_assert_cmpmem (tail, 7, full + STOKER_LANES - 7, 7);
  for (gsize i = 0; i < sizeof full; i++)
    g_assert_cmpuint (full[i], <=, 1);
  return 0;
}
