#include "cache/chunks/catalog.h"

#include "lib/base/base.h"
#include "lib/base/hash.h"

#include <fcntl.h>
#include <sqlite3.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC (sqlite3_stmt, sqlite3_finalize)

struct StokerCatalog {
  sqlite3 *db;
  gboolean damaged, was_short;
};

static int
note_outcome (StokerCatalog *catalog, int code)
{
  catalog->was_short = code == SQLITE_NOMEM
                       || ((code == SQLITE_CANTOPEN || code == SQLITE_IOERR)
                           && stoker_is_shortage (-sqlite3_system_errno (catalog->db)));
  catalog->damaged |=
      code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR || code == SQLITE_READONLY;
  return code;
}

StokerCatalog *
stoker_catalog_open (const char *path, gboolean *is_short)
{
  static const char set_up[] =
      "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE;"
      "PRAGMA secure_delete = OFF; PRAGMA cache_size = -512; PRAGMA cell_size_check = ON;"
      "CREATE TABLE IF NOT EXISTS records (kind, key, checksum, value, PRIMARY KEY (kind, key));";
  /* SQLite would make it readable by all. */
  int fd = open (path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  *is_short = fd < 0 && stoker_is_shortage (-errno);
  /* This writes, so it is left out for a catalog that exists, which must open on a full disk too. */
  g_autofree char *sql =
      g_strconcat (lseek (fd, 0, SEEK_END) == 0 ? "PRAGMA auto_vacuum = FULL;" : "", set_up, NULL);
  stoker_close (&fd);
  if (*is_short)
    return NULL;

  /* The area's lock is enough. SQLite's own could linger with a killed process. */
  StokerCatalog *catalog = g_new0 (StokerCatalog, 1);
  if (note_outcome (catalog, sqlite3_open_v2 (path, &catalog->db, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX,
                                              "unix-none"))
          == SQLITE_OK
      && note_outcome (catalog, sqlite3_exec (catalog->db, sql, NULL, NULL, NULL)) == SQLITE_OK)
    return catalog;
  *is_short = catalog->was_short;
  stoker_catalog_close (catalog);
  return NULL;
}

void
stoker_catalog_close (StokerCatalog *catalog)
{
  sqlite3_close (catalog->db);
  g_free (catalog);
}

gboolean
stoker_catalog_is_damaged (const StokerCatalog *catalog)
{
  return catalog->damaged;
}

gboolean
stoker_catalog_was_short (const StokerCatalog *catalog)
{
  return catalog->was_short;
}

/* ?1 is @kind, and ?2 is @key if there is one. */
static sqlite3_stmt *
prepare (StokerCatalog *catalog, const char *sql, StokerRecordKind kind, const char *key)
{
  sqlite3_stmt *statement = NULL;
  if (note_outcome (catalog, sqlite3_prepare_v2 (catalog->db, sql, -1, &statement, NULL)) != SQLITE_OK)
    return NULL;
  sqlite3_bind_int (statement, 1, (int)kind);
  if (key)
    sqlite3_bind_blob (statement, 2, key, (int)strlen (key), SQLITE_STATIC);
  return statement;
}

static int
step (StokerCatalog *catalog, sqlite3_stmt *statement)
{
  return statement ? note_outcome (catalog, sqlite3_step (statement)) : SQLITE_ERROR;
}

static gint64
checksum (StokerRecordKind kind, const char *key, const void *value, gsize size)
{
  return (gint64)stoker_hash (value, size, stoker_hash (key, strlen (key), kind));
}

GBytes *
stoker_catalog_get (StokerCatalog *catalog, StokerRecordKind kind, const char *key)
{
  g_autoptr (sqlite3_stmt) statement =
      prepare (catalog, "SELECT checksum, value FROM records WHERE kind = ?1 AND key = ?2", kind, key);
  if (step (catalog, statement) != SQLITE_ROW)
    return NULL;
  const void *value = sqlite3_column_blob (statement, 1);
  gsize size = sqlite3_column_bytes (statement, 1);
  return value && sqlite3_column_int64 (statement, 0) == checksum (kind, key, value, size)
             ? g_bytes_new (value, size)
             : NULL;
}

gboolean
stoker_catalog_put (StokerCatalog *catalog, StokerRecordKind kind, const char *key, GBytes *value)
{
  gsize size = 0;
  const void *data = g_bytes_get_data (value, &size);
  g_autoptr (sqlite3_stmt) statement =
      prepare (catalog, "INSERT OR REPLACE INTO records VALUES (?1, ?2, ?3, ?4)", kind, key);
  return statement && sqlite3_bind_int64 (statement, 3, checksum (kind, key, data, size)) == SQLITE_OK
         && sqlite3_bind_blob64 (statement, 4, data, size, SQLITE_STATIC) == SQLITE_OK
         && step (catalog, statement) == SQLITE_DONE;
}

void
stoker_catalog_delete (StokerCatalog *catalog, StokerRecordKind kind, const char *key)
{
  g_autoptr (sqlite3_stmt) statement =
      prepare (catalog, "DELETE FROM records WHERE kind = ?1 AND key = ?2", kind, key);
  step (catalog, statement);
}

gsize
stoker_catalog_size (StokerCatalog *catalog, StokerRecordKind kind, const char *key)
{
  g_autoptr (sqlite3_stmt) statement =
      prepare (catalog, "SELECT length (value) FROM records WHERE kind = ?1 AND key = ?2", kind, key);
  return step (catalog, statement) == SQLITE_ROW ? (guint32)sqlite3_column_int (statement, 0) : 0;
}

GStrv
stoker_catalog_keys (StokerCatalog *catalog, StokerRecordKind kind)
{
  g_autoptr (GStrvBuilder) keys = g_strv_builder_new ();
  g_autoptr (sqlite3_stmt) statement =
      prepare (catalog, "SELECT key FROM records WHERE kind = ?1", kind, NULL);
  while (step (catalog, statement) == SQLITE_ROW) {
    const char *key = (const char *)sqlite3_column_text (statement, 0);
    g_strv_builder_add (keys, key ? key : "");
  }
  return g_strv_builder_end (keys);
}

void
stoker_catalog_trim (StokerCatalog *catalog, StokerRecordKind kind, guint64 most)
{
  /* A record that is put gets a row number above all others. */
  g_autoptr (sqlite3_stmt) statement =
      prepare (catalog,
               "DELETE FROM records WHERE rowid IN (SELECT id FROM ("
               "  SELECT rowid AS id, sum (length (value) + 2 * length (key) + 32) OVER (ORDER BY rowid DESC)"
               "  AS newer FROM records WHERE kind = ?1) WHERE newer > ?2)",
               kind, NULL);
  if (statement)
    sqlite3_bind_int64 (statement, 2, (gint64)most);
  step (catalog, statement);
}
