/* stoker doctor SOURCE: what the measures of a share mean for a mount of it. */
#include "cache/source/s3/s3.h"
#include "lib/base/box.h"
#include "lib/base/path.h"
#include "lib/base/thread.h"
#include "tools/cli/node/checks.h"
#include "tools/cli/node/measure.h"

#define ANSWER_TIMEOUT (30 * STOKER_SECOND)
#define REMOTE_ROUND_TRIP 150             /* microseconds; a local disk is quicker */
#define FAR_ROUND_TRIP (10 * STOKER_MS)   /* at which the default number of fetchers limits small files */
#define SLOW_BANDWIDTH (500 * STOKER_MIB) /* a local disk takes a checkpoint faster */
#define LARGE_SKEW (2 * STOKER_SECOND)
#define TELLING_BYTES (16 * STOKER_MIB)

/* Shared with a thread that may be stuck on the share for good. */
typedef struct {
  char *path;
  gboolean may_write;
  StokerMeasures measures;
  GError *error;
} Trial;

static void
clear_trial (void *data)
{
  Trial *trial = data;
  g_free (trial->path);
  g_free (trial->measures.type);
  g_clear_error (&trial->error);
}

static void *
run_trial (void *data)
{
  Trial *trial = data;
  stoker_measure_share (trial->path, trial->may_write, &trial->measures, &trial->error);
  stoker_box_release (trial, clear_trial);
  return NULL;
}

static double
seconds_of (gint64 microseconds)
{
  return (double)microseconds / STOKER_SECOND;
}

static gboolean
bandwidth_is_telling (const StokerMeasures *measures)
{
  return measures->bytes_read >= TELLING_BYTES && measures->read_size >= STOKER_MIB;
}

static void
check_speed (json_t *checks, const StokerMeasures *measures)
{
  g_autofree char *rate = stoker_size_format ((guint64)measures->bandwidth);
  g_autofree char *total = stoker_size_format (measures->bytes_read);
  stoker_checks_add (checks, "round-trip", STOKER_FINE, NULL, "%.2f ms",
                     1000 * seconds_of (measures->round_trip));
  if (!measures->bytes_read)
    stoker_checks_add (checks, "bandwidth", STOKER_FINE, NULL, "unknown: there is no file to read");
  else
    stoker_checks_add (checks, "bandwidth", STOKER_FINE, NULL, "%s/s over %s%s", rate, total,
                       bandwidth_is_telling (measures) ? "" : "; large files may go faster");
}

static void
check_times (json_t *checks, const StokerMeasures *measures)
{
  if (!measures->tick_ns)
    stoker_checks_add (checks, "timestamps", STOKER_FINE, NULL, "unknown: too few files; --write tries one");
  else if (measures->tick_ns < 1000 * STOKER_SECOND)
    stoker_checks_add (checks, "timestamps", STOKER_FINE, NULL, "in steps of %" G_GINT64_FORMAT " ns",
                       measures->tick_ns);
  else
    stoker_checks_add (checks, "timestamps", STOKER_FINE, NULL,
                       "in whole seconds, so a file is cached for good only once it is a few seconds old");

  StokerVerdict verdict = ABS (measures->skew) >= LARGE_SKEW ? STOKER_WARNING : STOKER_FINE;
  const char *fix = "synchronise the clocks of this node and the server";
  if (measures->write_errno)
    stoker_checks_add (checks, "clock", STOKER_WARNING, "name a directory that you may write",
                       "cannot write a file: %s", g_strerror (measures->write_errno));
  else if (!measures->skew)
    stoker_checks_add (checks, "clock", STOKER_FINE, NULL, "%s",
                       measures->knows_skew ? "the server's agrees with ours"
                                            : "no file is from the future; --write measures the skew");
  else
    stoker_checks_add (checks, "clock", verdict, fix, "the server's is %s%.3f s %s ours",
                       measures->knows_skew ? "" : "at least ", seconds_of (ABS (measures->skew)),
                       measures->skew > 0 ? "ahead of" : "behind");
}

static void
suggest (json_t *suggestions, const char *option, const char *reason)
{
  json_array_append_new (suggestions, json_pack ("{s:s, s:s}", "option", option, "reason", reason));
}

static json_t *
suggest_options (const StokerMeasures *measures)
{
  json_t *suggestions = json_array ();
  gboolean is_remote = measures->round_trip >= REMOTE_ROUND_TRIP;
  if (is_remote || !measures->inodes_last)
    suggest (
        suggestions, "--read-only",
        "or --stable PATH, for data that no other node changes; otherwise each open waits for the share");
  if (measures->round_trip >= FAR_ROUND_TRIP)
    suggest (suggestions, "--fetchers 256", "small files arrive only as fast as calls can overlap");
  if (is_remote && bandwidth_is_telling (measures) && measures->bandwidth < SLOW_BANDWIDTH)
    suggest (suggestions, "--writes back", "with a --cache-dir, a checkpoint waits only for the local disk");
  return suggestions;
}

static json_t *
figures_of (const StokerMeasures *measures)
{
  return json_pack ("{s:o, s:f, s:o?, s:o?, s:o?, s:b, s:o}", "type", stoker_json_text (measures->type),
                    "round_trip_seconds", seconds_of (measures->round_trip), "bytes_per_second",
                    measures->bytes_read ? json_real (measures->bandwidth) : NULL, "tick_seconds",
                    measures->tick_ns ? json_real (seconds_of (measures->tick_ns) / 1000) : NULL,
                    "skew_seconds", measures->knows_skew ? json_real (seconds_of (measures->skew)) : NULL,
                    "inodes_last", measures->inodes_last, "suggestions", suggest_options (measures));
}

static json_t *
check_measures (json_t *checks, const StokerMeasures *measures)
{
  stoker_checks_add (checks, "source",
                     g_str_equal (measures->type, "fuse.stoker") ? STOKER_WARNING : STOKER_FINE,
                     "name the share itself, and not a Stoker mount of it", "of type %s", measures->type);
  check_speed (checks, measures);
  check_times (checks, measures);
  stoker_checks_add (checks, "inodes", STOKER_FINE, NULL, "%s",
                     measures->inodes_last
                         ? "their numbers last"
                         : "this type may renumber them, so files are known by name, size and time");
  return figures_of (measures);
}

/* A bucket has no figures, since each would cost requests. */
static void
check_bucket (json_t *checks, const char *url)
{
  static const StokerS3Access access;
  g_autoptr (GError) error = NULL;
  if (stoker_s3_source_new (url, "/", &access, &error))
    stoker_checks_add (checks, "source", STOKER_FINE, NULL, "a bucket that can be listed");
  else
    stoker_checks_add (checks, "source", STOKER_FAILURE, "check AWS_PROFILE, AWS_ENDPOINT_URL and AWS_REGION",
                       "%s", error->message);
}

json_t *
stoker_checks_add_source (json_t *checks, const char *path, gboolean may_write)
{
  if (stoker_path_is_bucket (path)) {
    check_bucket (checks, path);
    return NULL;
  }
  Trial *trial = stoker_box_new (Trial);
  *trial = (Trial){ .path = g_strdup (path), .may_write = may_write };
  pthread_t thread = stoker_thread_start ("measure", run_trial, stoker_box_acquire (trial));
  struct timespec deadline = { .tv_sec = (g_get_real_time () + ANSWER_TIMEOUT) / STOKER_SECOND };

  json_t *figures = NULL;
  if (pthread_timedjoin_np (thread, NULL, &deadline) != 0)
    stoker_checks_add (checks, "source", STOKER_FAILURE, "check its server and the network",
                       "%s has not answered within %.0f s", path, seconds_of (ANSWER_TIMEOUT));
  else if (trial->error)
    stoker_checks_add (checks, "source", STOKER_FAILURE, "name a directory that you may read", "%s",
                       trial->error->message);
  else
    figures = check_measures (checks, &trial->measures);
  stoker_box_release (trial, clear_trial);
  return figures;
}
