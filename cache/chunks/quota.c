#include "cache/chunks/quota.h"

#include "cache/chunks/survey.h"
#include "lib/base/base.h"
#include "lib/base/path.h"

#include <sys/stat.h>
#include <sys/statvfs.h>

#define LARGEST_STEP (256 * STOKER_MIB)
#define FULL_DISK (16 * STOKER_MIB) /* free bytes, below which the writers have no room for their batches */
#define TOP_OVERHEAD (3 * STOKER_BLOCK)      /* the directory, its top folder, and the file there */
#define RECHECK_INTERVAL (5 * STOKER_SECOND) /* a mount that is killed tells nobody */
#define UNANSWERED_PAUSE (30 * STOKER_SECOND)

struct StokerQuota {
  StokerCacheDir *dir;
  guint64 limit;
  char *top_path;
  StokerAreaAccount account; /* as last saved */
  StokerQuotaGrant grant;
  guint64 fixed;            /* as last requested */
  struct timespec top_time; /* at the last update */
  gint64 recheck_at, expects_nothing_until;
};

/* What the directory looks like from one mount. */
typedef struct {
  guint64 total;       /* the limit, less what belongs to no area */
  guint64 taken;       /* by the other areas */
  guint64 fixed;       /* of that, what they will not give up */
  guint64 reclaimable; /* of that, what the idle ones will */
  gboolean has_running;
} Others;

static guint64
minus (guint64 a, guint64 b)
{
  return a - MIN (a, b);
}

static guint64
step_of (const StokerQuota *quota)
{
  return MIN (quota->limit / 16, LARGEST_STEP);
}

StokerQuota *
stoker_quota_new (StokerCacheDir *dir, guint64 limit)
{
  StokerQuota *quota = g_new (StokerQuota, 1);
  *quota = (StokerQuota){ .dir = dir,
                          .limit = limit,
                          .top_path = stoker_path_parent (stoker_cache_dir_area_path (dir)),
                          .grant.share = limit };
  return quota;
}

/* The areas of the other mounts and sources. */
static StokerSurvey *
survey_others (const StokerQuota *quota)
{
  StokerSurvey *survey = stoker_survey_new (stoker_cache_dir_path (quota->dir), NULL);
  const char *own = stoker_path_name (stoker_cache_dir_area_path (quota->dir));
  for (guint i = 0; survey && i < survey->areas->len; i++)
    if (g_str_equal (stoker_survey_area (survey, i)->name, own))
      g_array_remove_index (survey->areas, i);
  return survey;
}

/* A running mount's account covers its journal. */
static guint64
idle_journal_bytes (const StokerQuota *quota, const StokerSurvey *survey)
{
  guint64 bytes = 0;
  for (guint number = stoker_journal_dir_count (survey->path); number > 0; number--) {
    gboolean is_used = number == stoker_cache_dir_journal (quota->dir);
    for (guint i = 0; i < survey->areas->len; i++)
      is_used |= stoker_survey_area (survey, i)->account.journal == number;
    bytes += is_used ? 0 : stoker_journal_dir_bytes (survey->path, number);
  }
  return bytes;
}

static Others
add_up (const StokerQuota *quota, const StokerSurvey *survey, guint64 journal_bytes)
{
  Others others = { .total = quota->limit };
  gboolean expects_nothing = stoker_now () < quota->expects_nothing_until;
  for (guint i = 0; i < survey->areas->len; i++) {
    const StokerSurveyedArea *area = stoker_survey_area (survey, i);
    const StokerAreaAccount *account = &area->account;
    guint64 fixed = area->is_running && expects_nothing ? account->reserved : account->fixed;
    others.total = MAX (others.total, account->limit);
    others.taken += account->reserved;
    others.fixed += fixed;
    others.reclaimable += area->is_running ? 0 : minus (account->reserved, fixed);
    others.has_running |= area->is_running;
  }
  others.total = minus (others.total, TOP_OVERHEAD + journal_bytes);
  return others;
}

/* What the others would take if no running mount had more than @level, but for what is fixed. */
static guint64
demand_at (const StokerSurvey *survey, guint64 level)
{
  guint64 bytes = 0;
  for (guint i = 0; i < survey->areas->len; i++) {
    const StokerSurveyedArea *area = stoker_survey_area (survey, i);
    bytes += MAX (area->account.fixed, area->is_running ? MIN (area->account.wanted, level) : 0);
  }
  return bytes;
}

/* Max-min fairness: a mount that wants less than an equal share leaves the rest to the others. */
static guint64
fair_share (const StokerQuota *quota, const StokerSurvey *survey, const Others *others, guint64 fixed)
{
  guint64 low = 0, high = MIN (quota->limit, minus (others->total, others->fixed)), most = high;
  while (low < high) {
    guint64 level = high - (high - low) / 2;
    if (level + demand_at (survey, level) <= others->total)
      low = level;
    else
      high = level - 1;
  }
  return MIN (MAX (low, fixed), most);
}

static void
save_account (StokerQuota *quota, const StokerSurvey *survey, StokerAreaAccount account, gboolean announces)
{
  gboolean has_changed = memcmp (&account, &quota->account, sizeof account) != 0;
  quota->account = account;
  account.used_at = g_get_real_time ();
  stoker_area_save_account (stoker_cache_dir_area (quota->dir), &account);
  if (survey && announces && has_changed)
    stoker_survey_announce (survey);
}

StokerQuotaGrant
stoker_quota_update (StokerQuota *quota, const StokerQuotaRequest *request)
{
  StokerQuotaGrant *grant = &quota->grant;
  g_autoptr (StokerSurvey) survey = survey_others (quota);
  quota->recheck_at = stoker_now () + RECHECK_INTERVAL;
  quota->fixed = request->fixed;
  if (!survey) {
    /* In a directory that has been deleted there is nobody to agree with. */
    gboolean is_gone = access (quota->top_path, F_OK) != 0 && !stoker_is_shortage (-errno);
    grant->allowed = is_gone ? grant->share : MAX (grant->allowed, MIN (request->used, grant->share));
    grant->is_pending = grant->allowed < MIN (request->needed, grant->share);
    return *grant;
  }

  guint64 journal_bytes = idle_journal_bytes (quota, survey);
  Others others = add_up (quota, survey, journal_bytes);
  guint64 needed = MIN (request->needed, fair_share (quota, survey, &others, request->fixed));
  stoker_survey_reclaim (survey, minus (others.taken + needed, others.total));

  others = add_up (quota, survey, journal_bytes);
  grant->share = fair_share (quota, survey, &others, request->fixed);
  grant->reclaimable = others.reclaimable;
  guint64 wanted = MIN (request->needed + step_of (quota), grant->share);
  grant->allowed = MAX (MIN (wanted, minus (others.total, others.taken)), MIN (request->used, grant->share));
  grant->is_pending = grant->allowed < MIN (request->needed, grant->share);

  save_account (quota, survey,
                (StokerAreaAccount){ .limit = quota->limit,
                                     .reserved = MAX (grant->allowed, request->used),
                                     .wanted = grant->is_pending ? wanted : grant->allowed,
                                     .fixed = MIN (request->fixed, grant->share),
                                     .pinned = request->pinned,
                                     .journal = stoker_cache_dir_journal (quota->dir) },
                others.has_running);

  struct stat st = { 0 };
  fstat (survey->top, &st);
  quota->top_time = st.st_mtim;
  if (!others.has_running && !others.fixed && !journal_bytes)
    quota->recheck_at = STOKER_FOREVER;
  return *grant;
}

gboolean
stoker_quota_is_stale (StokerQuota *quota, const StokerQuotaRequest *request)
{
  struct stat st;
  return stoker_now () >= quota->recheck_at
         || (stat (quota->top_path, &st) == 0
             && (request->fixed != quota->fixed || st.st_mtim.tv_sec != quota->top_time.tv_sec
                 || st.st_mtim.tv_nsec != quota->top_time.tv_nsec));
}

void
stoker_quota_stop_waiting (StokerQuota *quota)
{
  quota->expects_nothing_until = stoker_now () + UNANSWERED_PAUSE;
}

static guint64
free_on_disk (const StokerQuota *quota)
{
  struct statvfs disk;
  return statvfs (quota->top_path, &disk) == 0 ? (guint64)disk.f_bavail * disk.f_frsize : G_MAXUINT64;
}

guint64
stoker_quota_free_disk (StokerQuota *quota)
{
  guint64 before = free_on_disk (quota);
  g_autoptr (StokerSurvey) survey = before < FULL_DISK ? survey_others (quota) : NULL;
  if (survey)
    stoker_survey_reclaim (survey, FULL_DISK - before);
  return free_on_disk (quota);
}

void
stoker_quota_close (StokerQuota *quota, const StokerQuotaRequest *request)
{
  g_autoptr (StokerSurvey) survey = survey_others (quota);
  save_account (quota, survey,
                (StokerAreaAccount){ .reserved = request->used,
                                     .wanted = request->used,
                                     .fixed = request->pinned ? MIN (request->fixed, request->used) : 0,
                                     .pinned = request->pinned },
                TRUE);
}
