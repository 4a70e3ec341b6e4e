/* Finds the ranks that publish the same path. Rank 0 compares the paths' hashes, a bounded part at a time. */
#include "tools/mpi/round.h"

#define PATHS_IN_A_PASS 65536

typedef struct {
  guint64 hash;
  int rank;
} Claim;

static int
by_hash (gconstpointer a, gconstpointer b)
{
  guint64 left = ((const Claim *)a)->hash, right = ((const Claim *)b)->hash;
  return (left > right) - (left < right);
}

static guint64 *
own_hashes (StokerLink *link, guint64 part, guint64 parts, guint64 *count, GError **error)
{
  g_autoptr (json_t) answer = stoker_link_ask (
      link,
      json_pack ("{s:s, s:I, s:I}", "step", "paths", "part", (json_int_t)part, "parts", (json_int_t)parts),
      error);
  const json_t *list = json_object_get (answer, "hashes");
  *count = json_array_size (list);
  guint64 *hashes = g_new (guint64, *count);
  for (gsize i = 0; i < *count; i++)
    hashes[i] = json_integer_value (json_array_get (list, i));
  return hashes;
}

static void
add_claims (GArray *claims, int rank, const guint64 *hashes, guint64 count)
{
  for (guint64 i = 0; i < count; i++)
    g_array_append_vals (claims, &(Claim){ hashes[i], rank }, 1);
}

static void
compare_claims (StokerTeam *team, const guint64 *paths, const guint64 *own, guint64 count,
                guint8 *has_conflict)
{
  g_autoptr (GArray) claims = g_array_new (FALSE, FALSE, sizeof (Claim));
  add_claims (claims, 0, own, count);
  for (int rank = 1; rank < team->size; rank++) {
    if (!paths[rank])
      continue;
    stoker_team_receive (team, rank, STOKER_TAG_PATHS, &count, sizeof count);
    g_autofree guint64 *hashes = g_new (guint64, count);
    stoker_team_receive (team, rank, STOKER_TAG_PATHS, hashes, count * sizeof *hashes);
    add_claims (claims, rank, hashes, count);
  }
  g_array_sort (claims, by_hash);
  for (guint i = 1; i < claims->len; i++) {
    const Claim *claim = &g_array_index (claims, Claim, i);
    if (claim[-1].hash == claim->hash && claim[-1].rank != claim->rank)
      has_conflict[claim[-1].rank] = has_conflict[claim->rank] = TRUE;
  }
}

void
stoker_find_path_conflicts (StokerLink *link, const guint64 *paths, guint8 *has_conflict, GError **failure)
{
  StokerTeam *team = &link->rank->team;
  guint64 total = 0;
  for (int rank = 0; rank < team->size; rank++)
    total += paths[rank];

  guint64 parts = stoker_div_up (total, PATHS_IN_A_PASS);
  for (guint64 part = 0; part < parts; part++) {
    guint64 count = 0;
    g_autofree guint64 *hashes =
        paths[team->rank] && !*failure ? own_hashes (link, part, parts, &count, failure) : NULL;
    if (team->rank == 0) {
      compare_claims (team, paths, hashes, count, has_conflict);
    } else if (paths[team->rank]) {
      stoker_team_send (team, 0, STOKER_TAG_PATHS, &count, sizeof count);
      stoker_team_send (team, 0, STOKER_TAG_PATHS, hashes, count * sizeof *hashes);
    }
  }
  stoker_team_broadcast (team, 0, has_conflict, team->size);
}
