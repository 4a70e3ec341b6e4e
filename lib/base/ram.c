#include "lib/base/ram.h"

#include "lib/base/base.h"
#include "lib/base/path.h"

/* The number after @key at the start of a line of the file, or @fallback. */
static guint64
read_number (const char *dir, const char *name, const char *key, guint64 fallback)
{
  g_autofree char *path = stoker_path_join (dir, name);
  g_autofree char *text = NULL;
  if (!g_file_get_contents (path, &text, NULL, NULL))
    return fallback;

  const char *line = text;
  while (!g_str_has_prefix (line, key)) {
    line = strchr (line, '\n');
    if (!line++)
      return fallback;
  }
  char *end = NULL;
  guint64 number = g_ascii_strtoull (line + strlen (key), &end, 10);
  return end == line + strlen (key) ? fallback : number;
}

/* A limit may stand on the group or on any above it. */
static void
apply_cgroup (StokerRam *ram, const char *top, const char *group, const char *limit_file,
              const char *used_key)
{
  g_autofree char *dir = g_build_filename (top, group, NULL);
  while (stoker_path_below (dir, top)) {
    guint64 limit = read_number (dir, limit_file, "", G_MAXUINT64);
    if (limit < ram->total) {
      guint64 used = read_number (dir, "memory.stat", used_key, 0);
      ram->total = limit;
      ram->available = MIN (ram->available, limit - MIN (used, limit));
    }
    *strrchr (dir, '/') = '\0';
  }
}

StokerRam
stoker_ram_measure (void)
{
  guint64 total = (guint64)sysconf (_SC_PHYS_PAGES) * (guint64)sysconf (_SC_PAGESIZE);
  StokerRam ram = { total, read_number ("/proc", "meminfo", "MemAvailable:", 0) * STOKER_KIB };
  g_autofree char *text = NULL;
  if (!g_file_get_contents ("/proc/self/cgroup", &text, NULL, NULL))
    return ram;

  g_auto (GStrv) lines = g_strsplit (text, "\n", -1);
  for (char **line = lines; *line; line++) {
    const char *v1 = strstr (*line, ":memory:");
    if (v1)
      apply_cgroup (&ram, "/sys/fs/cgroup/memory", v1 + strlen (":memory:"), "memory.limit_in_bytes",
                    "total_rss ");
    else if (g_str_has_prefix (*line, "0::"))
      apply_cgroup (&ram, "/sys/fs/cgroup", *line + strlen ("0::"), "memory.max", "anon ");
  }
  return ram;
}
