/* stoker top. Rates are the differences between two status reports. */
#include "tools/cli/node/node.h"

#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <termios.h>

#define ENTER_SCREEN "\033[?1049h\033[?25l"
#define LEAVE_SCREEN "\033[?25h\033[?1049l"
#define BOLD "\033[1m"
#define PLAIN "\033[0m"

enum { LABEL_WIDTH = 8, BAR_WIDTH = 20, ROOMY = 72 };

typedef struct {
  GString *text;
  guint columns, rows_left;
  gboolean is_live;
} Frame;

/* Lines */

static guint
width_of (gunichar character)
{
  return g_unichar_iszerowidth (character) ? 0 : g_unichar_iswide (character) ? 2 : 1;
}

/* A path that is too long loses its start. */
static char *
tail_of (const char *text, guint columns)
{
  const char *start = text + strlen (text);
  for (guint used = 0;
       start > text && (used += width_of (g_utf8_get_char (g_utf8_prev_char (start)))) <= columns;)
    start = g_utf8_prev_char (start);
  for (int i = 0; start > text && *start && i < 2; i++)
    start = g_utf8_next_char (start);
  return g_strconcat (start > text ? ".." : "", start, NULL);
}

static void
add_line (Frame *frame, const char *line, gboolean is_bold)
{
  if (!frame->rows_left)
    return;
  const char *end = line;
  for (guint used = 0; *end && (used += width_of (g_utf8_get_char (end))) <= frame->columns;)
    end = g_utf8_next_char (end);
  g_string_append_printf (frame->text, "%s%s%.*s%s%s", frame->is_live ? "\033[K" : "",
                          is_bold && frame->is_live ? BOLD : "", (int)(end - line), line,
                          is_bold && frame->is_live ? PLAIN : "", --frame->rows_left ? "\n" : "");
}

static G_GNUC_PRINTF (3, 4) void add_row (Frame *frame, const char *label, const char *format, ...)
{
  va_list arguments;
  va_start (arguments, format);
  g_autofree char *text = g_strdup_vprintf (format, arguments);
  va_end (arguments);
  g_autofree char *line = g_strdup_printf ("%-*s %s", LABEL_WIDTH, label, text);
  add_line (frame, line, FALSE);
}

/* A percentage, with a bar where there is room. */
static char *
gauge (const Frame *frame, double share)
{
  static const char full[BAR_WIDTH + 1] = "####################";
  share = CLAMP (share, 0, 1);
  if (frame->columns < ROOMY)
    return g_strdup_printf ("%.0f%%", 100 * share);
  return g_strdup_printf ("[%-*.*s] %3.0f%%", BAR_WIDTH, (int)(share * BAR_WIDTH + 0.5), full, 100 * share);
}

/* Mounts */

static double
number (const json_t *object, const char *key)
{
  return json_number_value (json_object_get (object, key));
}

static double
growth (const json_t *now, const json_t *before, const char *key)
{
  return MAX (number (now, key) - number (before, key), 0);
}

static void
add_traffic (Frame *frame, const json_t *now, const json_t *before)
{
  double seconds = MAX (growth (now, before, "uptime_seconds"), 0.001);
  double ready = growth (now, before, "hit_bytes") + growth (now, before, "pushed_bytes");
  double served = ready + growth (now, before, "miss_bytes");
  g_autofree char *served_rate = stoker_size_format ((guint64)(served / seconds));
  g_autofree char *source_rate =
      stoker_size_format ((guint64)(growth (now, before, "source_read_bytes") / seconds));
  g_autofree char *hits = served > 0 ? gauge (frame, ready / served) : g_strdup ("-");
  g_autofree char *waiting = gauge (frame, growth (now, before, "stall_seconds") / seconds);
  add_row (frame, "Served", "%s/s", served_rate);
  add_row (frame, "Source", "%s/s", source_rate);
  g_autofree char *taken = stoker_size_format ((guint64)(growth (now, before, "peer_read_bytes") / seconds));
  g_autofree char *given =
      stoker_size_format ((guint64)(growth (now, before, "peer_served_bytes") / seconds));
  if (number (now, "peers") > 0)
    add_row (frame, "Peers", "%.0f, %s/s taken, %s/s given", number (now, "peers"), taken, given);
  add_row (frame, "Hit rate", "%s", hits);
  add_row (frame, "Waiting", "%s, %.0f requests", waiting, number (now, "waiting_requests"));
}

static void
add_holdings (Frame *frame, const json_t *now)
{
  g_autofree char *fullness =
      gauge (frame, number (now, "cache_bytes") / MAX (number (now, "cache_limit_bytes"), 1));
  g_autofree char *limit = stoker_cli_size (now, "cache_limit_bytes");
  g_autofree char *dirty = stoker_cli_size (now, "dirty_bytes");
  g_autofree char *last_error = stoker_cli_text (now, "last_error");
  add_row (frame, "Cache", "%s of %s", fullness, limit);
  add_row (frame, "Backlog", "%s, oldest %.0f s", dirty, number (now, "oldest_dirty_seconds"));
  if (number (now, "restarts") > 0)
    add_row (frame, "Restarts", "%.0f", number (now, "restarts"));
  if (*last_error)
    add_row (frame, "Error", "%s", last_error);
}

static void
add_dataset (Frame *frame, const json_t *dataset)
{
  g_autofree char *path = stoker_cli_text (dataset, "path");
  g_autofree char *order = stoker_cli_text (dataset, "order");
  g_autofree char *shown = tail_of (path, frame->columns - LABEL_WIDTH - 1);
  g_autofree char *cached = json_is_number (json_object_get (dataset, "cached_fraction"))
                                ? gauge (frame, number (dataset, "cached_fraction"))
                                : g_strdup ("?");
  add_row (frame, "Dataset", "%s", shown);
  add_row (frame, "", "%s cached, epoch %.0f, %s", cached, number (dataset, "epochs"),
           g_str_equal (order, "none") ? "no pattern" : order);
}

/* A new serving process counts from zero. */
static const json_t *
find_earlier (const json_t *reports, const json_t *now)
{
  for (gsize i = 0; i < json_array_size (reports); i++)
    if (number (json_array_get (reports, i), "pid") == number (now, "pid"))
      return json_array_get (reports, i);
  return NULL;
}

static void
add_mount (Frame *frame, const json_t *now, const json_t *before)
{
  g_autofree char *mountpoint = stoker_cli_text (now, "mountpoint");
  g_autofree char *source = stoker_cli_text (now, "source");
  g_autofree char *shown = tail_of (mountpoint, frame->columns);
  g_autofree char *title =
      frame->columns < ROOMY ? g_strdup (shown) : g_strconcat (shown, " serves ", source, NULL);
  add_line (frame, title, TRUE);
  add_traffic (frame, now, before);
  add_holdings (frame, now);
  const json_t *datasets = json_object_get (now, "datasets");
  for (gsize i = 0; i < json_array_size (datasets); i++)
    add_dataset (frame, json_array_get (datasets, i));
  add_line (frame, "", FALSE);
}

static void
draw (const json_t *reports, const json_t *earlier, gboolean is_live)
{
  struct winsize size = { 0 };
  ioctl (STDOUT_FILENO, TIOCGWINSZ, &size);
  g_autoptr (GString) text = g_string_new (is_live ? "\033[H" : "");
  Frame frame = { text, size.ws_col ? MAX (size.ws_col, LABEL_WIDTH + 4) : G_MAXINT,
                  is_live && size.ws_row ? size.ws_row : G_MAXINT, is_live };
  for (gsize i = 0; i < json_array_size (reports); i++)
    add_mount (&frame, json_array_get (reports, i), find_earlier (earlier, json_array_get (reports, i)));
  if (!json_array_size (reports))
    add_line (&frame, "No mounts", FALSE);
  printf ("%s%s", text->str, is_live && frame.rows_left ? "\033[J" : "");
  fflush (stdout);
}

/* The terminal */

static struct termios usual_mode;

static void
enter_screen (int number)
{
  struct termios mode = usual_mode;
  mode.c_lflag &= ~(ICANON | ECHO);
  tcsetattr (STDIN_FILENO, TCSANOW, &mode);
  ssize_t written = write (STDOUT_FILENO, ENTER_SCREEN, strlen (ENTER_SCREEN));
  (void)written;
}

/* Is a handler, so that the terminal is put right even while a daemon keeps this waiting. */
static void
leave_screen (int number)
{
  tcsetattr (STDIN_FILENO, TCSANOW, &usual_mode);
  ssize_t written = write (STDOUT_FILENO, LEAVE_SCREEN, strlen (LEAVE_SCREEN));
  (void)written;
  if (number == SIGTSTP)
    raise (SIGSTOP);
  else if (number)
    _exit (0);
}

static void
wake (int number)
{
}

static void
take_terminal (void)
{
  const int ends[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP };
  tcgetattr (STDIN_FILENO, &usual_mode);
  for (gsize i = 0; i < G_N_ELEMENTS (ends); i++)
    signal (ends[i], leave_screen);
  signal (SIGCONT, enter_screen);
  signal (SIGWINCH, wake);
  enter_screen (0);
}

static gboolean
user_quits_within (gint64 time)
{
  struct pollfd keys = { isatty (STDIN_FILENO) ? STDIN_FILENO : -1, POLLIN, 0 };
  char key = 'q';
  return poll (&keys, 1, (int)MIN (time / STOKER_MS, G_MAXINT)) > 0
         && (read (STDIN_FILENO, &key, 1) <= 0 || g_ascii_tolower (key) == 'q');
}

static int
watch (const char *path, gint64 interval, gboolean is_live)
{
  g_autoptr (GError) error = NULL;
  g_autoptr (json_t) reports = stoker_cli_gather_reports (path, &error);
  if (!reports)
    return stoker_cli_report (error);
  if (is_live)
    take_terminal ();
  g_usleep (is_live ? MIN (interval, 200 * STOKER_MS) : interval);
  do {
    g_autoptr (json_t) earlier = reports;
    reports = stoker_cli_gather_reports (path, &error);
    if (reports)
      draw (reports, earlier, is_live);
  } while (is_live && reports && !user_quits_within (interval));
  if (is_live)
    leave_screen (0);
  return reports ? 0 : stoker_cli_report (error);
}

int
stoker_cli_top (char **words)
{
  gboolean once = FALSE, as_json = FALSE;
  g_autofree char *interval_text = NULL;
  gint64 interval = STOKER_SECOND;
  const GOptionEntry entries[] = { { "once", .arg_data = &once },
                                   { "json", .arg_data = &as_json },
                                   { "interval", .arg = G_OPTION_ARG_FILENAME, .arg_data = &interval_text },
                                   { 0 } };
  g_auto (GStrv) operands = stoker_cli_parse ("top", words, entries);
  if (!operands)
    return STOKER_EXIT_USAGE;
  if (g_strv_length (operands) > 1)
    return stoker_cli_usage_error ("top", "takes one mountpoint at most");
  if (interval_text && (!stoker_duration_parse (interval_text, &interval) || interval < 50 * STOKER_MS))
    return stoker_cli_usage_error ("top", "--interval needs a duration of 50ms or more");
  const char *path = operands[0] ? operands[0] : stoker_cli_job_mount ();
  if (as_json)
    return stoker_cli_print_status (path, TRUE);
  return watch (path, interval, !once && isatty (STDOUT_FILENO));
}
