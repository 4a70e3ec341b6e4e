/* A store in a scratch directory, reached through a StokerIo whose calls can be made to fail. */
#pragma once

#include "lib/store/commit.h"
#include "lib/store/json.h"

typedef struct {
  StokerIo io;
  StokerIo *plain;
  atomic_int calls;
  int failing_call;   /* counted from 1; 0 for none */
  gboolean lasting;   /* every later call fails too, which is what a kill looks like to the files */
  gboolean after_all; /* the failing call takes effect, as when only its reply is lost */
  gboolean (*watch_read) (const char *path, guint64 offset, gsize size);
} FaultyIo;

/* It makes one call at a time, so their order is always the same. Syncs do nothing. */
FaultyIo *faulty_io_new (const char *path);

/* A new directory, which is removed when the program ends. */
const char *scratch_directory (void);
guint count_names (const char *directory, const char *below);

enum { TABLE_ROWS = 6000, TABLE_COLUMNS = 5 };
typedef guint32 Row[TABLE_COLUMNS];

extern const StokerTensor table_tensor;
/* TABLE_ROWS rows, for g_free(). */
Row *table_new (guint32 seed);
guint64 persist_table (StokerStore *store, Row *table, GError **error);
/* Changes every seventh row of @table, and persists those. */
guint64 persist_some_rows (StokerStore *store, Row *table, GError **error);
void assert_table (StokerSnapshot *snapshot, Row *table);
