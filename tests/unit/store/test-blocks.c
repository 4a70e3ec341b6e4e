#include "lib/store/block.h"
#include "lib/store/cast.h"
#include "tests/unit/store/fixture.h"

#include <math.h>

static void
cast_one (const char *from, const void *source, const char *to, void *target)
{
  StokerItemType source_type, target_type;
  g_assert_true (stoker_item_type_parse (from, &source_type) && stoker_item_type_parse (to, &target_type));
  g_assert_true (stoker_cast_possible (&source_type, &target_type));
  stoker_cast (&source_type, source, &target_type, target, 1);
}

#define ASSERT_CAST(from, from_c, value, to, to_c, expected)                                                 \
  G_STMT_START                                                                                               \
  {                                                                                                          \
    to_c result = 0;                                                                                         \
    cast_one (from, &(from_c){ value }, to, &result);                                                        \
    g_assert_true (result == (expected));                                                                    \
  }                                                                                                          \
  G_STMT_END

static void
test_casts (void)
{
  ASSERT_CAST ("i1", gint8, -3, "i8", gint64, -3);
  ASSERT_CAST ("u8", guint64, G_MAXUINT64 - 1, "i8", gint64, -2);
  ASSERT_CAST ("u8", guint64, G_MAXUINT64, "f8", double, 0x1p64);
  ASSERT_CAST (">i2", guint16, 0xfeff, "f4", float, -2);
  ASSERT_CAST ("i4", gint32, 1, ">u2", guint16, 0x100);
  ASSERT_CAST ("b1", guint8, 7, "i4", gint32, 1);
  ASSERT_CAST ("f8", double, -2.9, "i4", gint32, -2);
  ASSERT_CAST ("f8", double, -1e30, "i4", gint32, G_MININT32);
  ASSERT_CAST ("f4", float, 1e30F, "u8", guint64, G_MAXUINT64);
  ASSERT_CAST ("f4", float, NAN, "i8", gint64, 0);
  ASSERT_CAST ("f8", double, 2049, "f2", guint16, 0x6800); /* a tie goes to the even one */
  ASSERT_CAST ("f8", double, 65520, "f2", guint16, 0x7c00);
  ASSERT_CAST ("f2", guint16, 0x8001, "f8", double, -0x1p-24);
  ASSERT_CAST ("c8", _Complex float, __builtin_complex (1.0F, 2.0F), "c16", _Complex double,
               __builtin_complex (1.0, 2.0));

  for (guint half = 0; half <= 0x7c00; half++) {
    float single = 0;
    cast_one ("f2", &(guint16){ half }, "f4", &single);
    ASSERT_CAST ("f4", float, single, "f2", guint16, half);
  }
}

static void
test_rows_across_files (void)
{
  g_autofree char *path = g_build_filename (scratch_directory (), "a", "b", NULL);
  g_autofree Row *table = table_new (1);
  g_autofree double *read = g_new (double, TABLE_ROWS *TABLE_COLUMNS);
  StokerBlock *block =
      stoker_block_create (path, ">u8", TABLE_COLUMNS, (guint64[]){ 1000, 0, 2000 }, 3, NULL);
  g_assert_true (stoker_block_write (block, 0, 3000, "u4", table + 3000, 3000 * sizeof (Row), NULL));
  g_assert_true (stoker_block_write (block, 0, 2000, "u4", table, 2000 * sizeof (Row), NULL));
  g_assert_true (stoker_block_close (block, NULL));

  block = stoker_block_open (path, NULL);
  g_assert_true (stoker_block_grow (block, (guint64[]){ TABLE_ROWS - 3000 }, 1, NULL));
  g_assert_true (stoker_block_write (block, 2000, TABLE_ROWS - 2000, "u4", table + 2000,
                                     (TABLE_ROWS - 2000) * sizeof (Row), NULL));
  g_assert_true (stoker_block_close (block, NULL));

  g_autoptr (StokerBlock) again = stoker_block_open (path, NULL);
  g_assert_cmpuint (stoker_block_file_count (again), ==, 4);
  g_assert_true (stoker_block_verify (again, NULL));
  g_assert_true (stoker_block_read (again, 0, TABLE_ROWS, "f8", read, 2 * sizeof (Row) * TABLE_ROWS, NULL));
  for (gsize i = 0; i < (gsize)TABLE_ROWS * TABLE_COLUMNS; i++)
    g_assert_cmpfloat (read[i], ==, ((guint32 *)table)[i]);

  guint8 bytes[3];
  g_assert_true (stoker_block_read_bytes (again, 8 * TABLE_COLUMNS * 1000 + 1, sizeof bytes, bytes, NULL));
  g_assert_cmpmem (bytes, sizeof bytes, (guint8 *)table[1000] + 1, sizeof bytes);
}

static void
test_sums_of_several_writers (void)
{
  const char *path = scratch_directory ();
  g_autoptr (StokerBlock) leader = stoker_block_create (path, "u1", 1, (guint64[]){ 3, 3 }, 2, NULL);
  for (guint64 first = 0; first < 6; first += 2) {
    g_autoptr (StokerBlock) writer = stoker_block_open (path, NULL);
    guint32 sums[2];
    g_assert_true (stoker_block_write (writer, first, 2, NULL, "ab", 2, NULL));
    g_assert_true (stoker_block_take_sums (writer, sums, NULL));
    g_assert_false (stoker_block_verify (leader, NULL));
    stoker_block_add_sums (leader, sums);
  }
  g_assert_true (stoker_block_flush (leader, NULL));
  g_autoptr (StokerBlock) reader = stoker_block_open (path, NULL);
  g_assert_true (stoker_block_verify (reader, NULL));
}

static void
test_attributes_and_listing (void)
{
  const char *root = scratch_directory ();
  const char *const names[] = { ".", "z", "a/x", "a/x/inside", ".hidden" };
  for (gsize i = 0; i < G_N_ELEMENTS (names); i++) {
    g_autofree char *path = g_strconcat (root, "/", names[i], NULL);
    StokerBlock *block = stoker_block_create (path, NULL, 0, NULL, 0, NULL);
    g_assert_true (stoker_block_set_attribute (block, "z", "f8", (double[]){ 1.5, 2 }, 2, NULL)
                   && stoker_block_set_attribute (block, "gone", "S1", "x", 1, NULL)
                   && stoker_block_set_attribute (block, "a", "S1", "x\ny", 3, NULL)
                   && stoker_block_set_attribute (block, "gone", NULL, NULL, 0, NULL));
    g_assert_true (stoker_block_close (block, NULL));
  }
  g_auto (GStrv) found = stoker_block_list (root, NULL);
  g_assert_cmpstrv (found, ((const char *[]){ "a/x", "z", NULL }));

  g_autofree char *file = g_build_filename (root, "attr-v2", NULL), *text = NULL;
  g_file_get_contents (file, &text, NULL, NULL);
  g_assert_cmpstr (text, ==,
                   "a <S1 3 780A79 #HUMANE [ x?y ]\n"
                   "z <f8 2 000000000000F83F0000000000000040 #HUMANE [ 1.5 2 ]\n");
  g_autoptr (StokerBlock) block = stoker_block_open (root, NULL);
  gint32 values[2] = { 0 };
  g_assert_true (stoker_block_get_attribute (block, "z", "i4", values, 2, NULL));
  g_assert_cmpint (values[1], ==, 2);
}

static void
assert_refused (gboolean done, GError **error, const char *words)
{
  g_assert_false (done);
  g_assert_nonnull (strstr ((*error)->message, words));
  g_clear_error (error);
}

static void
test_refusals (void)
{
  const char *path = scratch_directory ();
  g_autoptr (StokerBlock) block = stoker_block_create (path, "c8", 1, (guint64[]){ 2 }, 1, NULL);
  GError *error = NULL;
  char bytes[16];
  assert_refused (stoker_block_create (path, "f4", 1, NULL, 0, &error) != NULL, &error, "a block already");
  assert_refused (stoker_block_create (path, "V2", 1, NULL, 0, &error) != NULL, &error, "no type");
  assert_refused (stoker_block_open (scratch_directory (), &error) != NULL, &error, "no header");
  assert_refused (stoker_block_read (block, 1, 2, NULL, bytes, 16, &error), &error, "out of range");
  assert_refused (stoker_block_read (block, 0, 2, NULL, bytes, 15, &error), &error, "wrong size");
  assert_refused (stoker_block_read (block, 0, 2, "f8", bytes, 16, &error), &error, "cannot cast <c8 to <f8");
  assert_refused (stoker_block_grow (block, (guint64[]){ G_MAXUINT64 }, 1, &error), &error, "2^56");
  assert_refused (stoker_block_set_attribute (block, "a b", "S1", "x", 1, &error), &error, "white space");
  assert_refused (stoker_block_set_attribute (block, "a", "S1", "", 0, &error), &error, "1 item");
  assert_refused (stoker_block_get_attribute (block, "a", "S1", bytes, 1, &error), &error, "no attribute");
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/casts", test_casts);
  g_test_add_func ("/rows-across-files", test_rows_across_files);
  g_test_add_func ("/sums-of-several-writers", test_sums_of_several_writers);
  g_test_add_func ("/attributes-and-listing", test_attributes_and_listing);
  g_test_add_func ("/refusals", test_refusals);
  return g_test_run ();
}
