#include "control.h"

#include <string.h>

#include "faults.h"
#include "filesystem.h"
#include "nodes.h"
#include "power.h"
#include "state.h"
#include "trace.h"

#define MAX_ERRNO 511 /* the kernel rejects a reply with a higher one */
#define ALL_CALLS ((1 << SHARE_N_CALLS) - 1)

static const struct {
  const char *name;
  gint64 max;
  gint64 min;
} settings[SHARE_N_SETTINGS] = {
  [SHARE_LATENCY_US] = { "latency_us", G_MAXINT32, 0 },
  [SHARE_BYTES_PER_SECOND] = { "bytes_per_second", G_MAXINT64, 0 },
  [SHARE_STREAM_BYTES_PER_SECOND] = { "stream_bytes_per_second", G_MAXINT64, 0 },
  [SHARE_CACHE_MS] = { "cache_ms", G_MAXINT32, 0 },
  [SHARE_LISTING_ATTRIBUTES] = { "listing_attributes", 1, 0 },
  [SHARE_NFS3] = { "nfs3", 1, 0 },
  [SHARE_WHOLE_SECONDS] = { "whole_seconds", 1, 0 },
  [SHARE_NO_CTIME] = { "no_ctime", 1, 0 },
  [SHARE_SKEW_S] = { "skew_s", 1000000, -1000000 },
  [SHARE_OWN_INODES] = { "own_inodes", 1, 0 },
  [SHARE_FROZEN_DIRECTORIES] = { "frozen_directories", 1, 0 },
  [SHARE_DIRECTORY_SUMS] = { "directory_sums", 1, 0 },
  [SHARE_CLOSE_TO_OPEN] = { "close_to_open", 1, 0 },
  [SHARE_KEEPS_OPEN_FILES] = { "keeps_open_files", 1, 0 },
  [SHARE_ROOT_SQUASH] = { "root_squash", 1, 0 },
  [SHARE_SILLY_RENAME] = { "silly_rename", 1, 0 },
  [SHARE_SEQUENTIAL_WRITES] = { "sequential_writes", 1, 0 },
  [SHARE_CROWDING_FROM] = { "crowding_from", G_MAXINT32, 1 },
  [SHARE_CROWDING_PERCENT] = { "crowding_percent", 10000, 0 },
  [SHARE_SPACE] = { "space", G_MAXINT64, -1 },
  [SHARE_READ_ERRNO] = { "read_errno", MAX_ERRNO, 0 },
  [SHARE_WRITE_ERRNO] = { "write_errno", MAX_ERRNO, 0 },
  [SHARE_CALL_ERRNO] = { "call_errno", MAX_ERRNO, 0 },
  [SHARE_CLOSE_ERRNO] = { "close_errno", MAX_ERRNO, 0 },
  [SHARE_HANG_CALLS] = { "hang_calls", ALL_CALLS, 0 },
  [SHARE_FAULT_CALLS] = { "fault_calls", ALL_CALLS, 0 },
  [SHARE_FAULT_ERRNO] = { "fault_errno", MAX_ERRNO, 1 },
  [SHARE_FAULT_LASTS] = { "fault_lasts", 1, 0 },
  [SHARE_FAULT_VICTIM] = { "fault_victim", G_MAXINT32, 0 },
  [SHARE_FAULT_COUNTDOWN] = { "fault_countdown", G_MAXINT64, 1 },
  [SHARE_TRACK_SYNCS] = { "track_syncs", 1, 1 },
  [SHARE_TRACE] = { "trace", 1, 0 },
};

static const char *const counter_names[SHARE_N_COUNTERS] = {
  [SHARE_ROUND_TRIPS] = "round_trips",
  [SHARE_LOOKUPS] = "lookups",
  [SHARE_GETATTRS] = "getattrs",
  [SHARE_LISTINGS] = "listings",
  [SHARE_OPENS] = "opens",
  [SHARE_READS] = "reads",
  [SHARE_BYTES_READ] = "bytes_read",
  [SHARE_PEAK_READS] = "peak_reads",
  [SHARE_WRITES] = "writes",
  [SHARE_BYTES_WRITTEN] = "bytes_written",
  [SHARE_PEAK_WRITES] = "peak_writes",
  [SHARE_PEAK_WRITERS] = "peak_writers",
  [SHARE_SYNCS] = "syncs",
  [SHARE_CHANGES] = "changes",
  [SHARE_FAULTS] = "faults",
  [SHARE_HELD_CALLS] = "held_calls",
};

static void
append_member (const char *name, guint64 value, void *data)
{
  GString *members = data;

  g_string_append (members, members->len > 0 ? ", \"" : "\"");
  g_string_append_uri_escaped (members, name, "/", FALSE);
  g_string_append_printf (members, "\": %" G_GUINT64_FORMAT, value);
}

static void
reset (void)
{
  for (int i = 0; i < SHARE_N_COUNTERS; i++)
    if (i != SHARE_HELD_CALLS)
      share_counters[i] = 0;
  for (int i = 0; i < SHARE_N_CALLS; i++)
    share_call_counts[i] = 0;
  share_nodes_reset_reads ();
  share_trace_reset ();
}

/* Returns NULL, or what is wrong. */
static const char *
change_setting (const char *name, const char *text)
{
  gint64 value;

  for (int i = 0; i < SHARE_N_SETTINGS; i++)
    if (strcmp (name, settings[i].name) == 0) {
      if (!g_ascii_string_to_signed (text, 10, settings[i].min, settings[i].max, &value, NULL))
        return "the value is out of range";
      share_settings[i] = value;
      if (i >= SHARE_WHOLE_SECONDS && i <= SHARE_DIRECTORY_SUMS)
        share_filesystem_expire_root ();
      return NULL;
    }
  return "no such setting";
}

char *
share_control_run (const char *command)
{
  g_autoptr (GString) members = g_string_new (NULL);
  g_auto (GStrv) words = g_strsplit (command, " ", 3);
  const char *problem = NULL;

  if (strcmp (command, "counters") == 0)
    for (int i = 0; i < SHARE_N_COUNTERS; i++)
      append_member (counter_names[i], share_counters[i], members);
  else if (strcmp (command, "calls") == 0)
    for (int i = 0; i < SHARE_N_CALLS; i++)
      append_member (share_call_names[i], share_call_counts[i], members);
  else if (strcmp (command, "trace") == 0)
    share_trace_append (members);
  else if (g_strv_length (words) == 3 && strcmp (words[0], "cut") == 0)
    problem = share_power_cut (strcmp (words[1], "all") == 0, g_ascii_strtoull (words[2], NULL, 10));
  else if (g_str_has_prefix (command, "only "))
    share_faults_limit (command + strlen ("only "));
  else if (strcmp (command, "paths") == 0)
    share_nodes_visit_reads (append_member, members);
  else if (strcmp (command, "reset") == 0)
    reset ();
  else if (g_strv_length (words) == 3 && strcmp (words[0], "set") == 0)
    problem = change_setting (words[1], words[2]);
  else
    problem = "no such command";

  if (problem != NULL)
    return g_strdup_printf ("{\"error\": \"%s\"}", problem);
  return g_strdup_printf ("{%s}", members->str);
}
