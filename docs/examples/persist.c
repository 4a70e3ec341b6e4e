/* Persists a table, then two dirty rows of it, and restores one.
 * Build with: cc persist.c $(pkg-config --cflags --libs stoker) */
#include <stdio.h>
#include <stoker.h>

static float table[1000][64], row[64];

int
main (void)
{
  const uint64_t shape[] = { 1000, 64 };
  const int64_t dirty[] = { 7, 3, 7 };
  StokerTensorWrite write = { { "emb", shape, 2, STOKER_DTYPE_F32 }, table, sizeof table };
  StokerTensorRead read = { "emb", 7, 1, row, sizeof row };
  StokerSnapshot *snapshot = NULL;
  StokerError *error = NULL;

  StokerStore *store = stoker_store_open ("ckpt", STOKER_STORE_CREATE, &error);
  if (store && stoker_store_persist (store, &write, 1, NULL, 0, &error)) {
    table[7][0] = table[3][0] = 0.5f;
    write.mode = STOKER_WRITE_DIRTY;
    write.rows = dirty;
    write.row_count = 3;
    if (stoker_store_persist (store, &write, 1, NULL, 0, &error))
      snapshot = stoker_snapshot_open (store, 0, &error);
  }
  if (snapshot && stoker_store_restore (store, snapshot, &read, 1, &error))
    printf ("generation %d: %g\n", (int)stoker_snapshot_generation (snapshot), row[0]);

  int status = error != NULL;
  if (error)
    fprintf (stderr, "%s\n", stoker_error_message (error));
  stoker_error_free (error);
  stoker_snapshot_close (snapshot);
  stoker_store_close (store);
  return status;
}
