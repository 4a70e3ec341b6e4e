#include "daemon/config/options.h"

#include "cache/cache.h"
#include "daemon/config/config.h"
#include "lib/base/hash.h"
#include "lib/base/lines.h"
#include "lib/base/path.h"

#define LARGEST_CONFIG STOKER_MIB
#define LARGEST_COUNT 1000000

typedef enum {
  SWITCH,
  DISKS,
  SIZE,
  RATE,
  DURATION,
  COUNT,
  LEVEL,
  RESPONSES,
  RULE,
  CONFIG,
  WRITES,
  PLACE,
  PATHS,
  ADDRESS,
  URL,
  NAME
} Kind;

typedef struct {
  const char *name;
  Kind kind;
  gsize offset;
  const char *help;
} Option;

#define FIELD(name) offsetof (StokerOptions, name)

static const Option table[] = {
  { "cache-dir", DISKS, FIELD (cache_dirs),
    "where the cache lives, once for each disk (default: on a local one)" },
  { "cache-size", SIZE, FIELD (cache_size),
    "their limit together; 0 for memory only (default: half the free space)" },
  { "memory", SIZE, FIELD (memory), "the limit on data in the daemon's own memory" },
  { "read-only", SWITCH, FIELD (read_only), "trade freshness at open for the fastest reads" },
  { "stable", PATHS, FIELD (stable),
    "the same for PATH alone, which no other node changes; may be repeated" },
  { "immutable", SWITCH, FIELD (immutable), "read-only, and check the source only on refresh" },
  { "writes", WRITES, FIELD (writes), "through (default), back or collective" },
  { "drain-timeout", DURATION, FIELD (drain_timeout),
    "how long an unmount waits for a flush that has stopped (default: 30s)" },
  { "ttl", DURATION, FIELD (ttl), "how long a check of a large stable set holds (default: 60s)" },
  { "source-timeout", DURATION, FIELD (source_timeout),
    "give up on a source that hangs or fails after this long (default: wait)" },
  { "fetchers", COUNT, FIELD (fetchers), "calls to the source at once (default: 64)" },
  { "bandwidth", RATE, FIELD (bandwidth), "the limit on background traffic, a second" },
  { "no-prefetch", SWITCH, FIELD (no_prefetch), "fetch only what is read" },
  { "disable", RESPONSES, FIELD (disabled), "switch off responses, such as shuffle,compression" },
  { "class", RULE, FIELD (class_rules), "treat matching files as CLASS; may be repeated" },
  { "max-open-files", COUNT, FIELD (max_open_files), "files whose state is kept (default: 4096)" },
  { "idle-timeout", DURATION, FIELD (idle_timeout),
    "how long an unread file's state is kept (default: 60s)" },
  { "allow-other", SWITCH, FIELD (allow_other), "let other users in, each with their own rights" },
  { "acl", SWITCH, FIELD (acl), "no effect: --allow-other applies the source's ACLs" },
  { "noexec", SWITCH, FIELD (noexec), "refuse to run programs from the mount" },
  { "follow-symlinks", SWITCH, FIELD (follow_symlinks), "cache the targets of links that leave the source" },
  { "no-list-views", SWITCH, FIELD (no_list_views),
    "leave the views of stores out of listings, as for a backup" },
  { "source", PLACE, FIELD (source), "SOURCE, for a config file" },
  { "mountpoint", PLACE, FIELD (mountpoint), "MOUNTPOINT, for a config file" },
  { "source-mount", PLACE, FIELD (source_mount), "where the source's filesystem must be mounted" },
  { "wait-for-source", DURATION, FIELD (wait_for_source), "how long to wait for that, at the start" },
  { "endpoint-url", URL, FIELD (bucket.endpoint_url),
    "a bucket's server (default: $AWS_ENDPOINT_URL, or AWS)" },
  { "profile", NAME, FIELD (bucket.profile), "the profile in ~/.aws by which to read a bucket" },
  { "no-sign-request", SWITCH, FIELD (bucket.is_unsigned), "read a public bucket without credentials" },
  { "metrics", ADDRESS, FIELD (metrics), "serve Prometheus metrics there" },
  { "no-restart", SWITCH, FIELD (no_restart), "let a crash end the mount" },
  { "foreground", SWITCH, FIELD (foreground), "stay in the foreground" },
  { "config", CONFIG, 0, "read options from lines of NAME = VALUE" },
  { "log-level", LEVEL, FIELD (log_level), "error, warning (default), info or debug" },
};

static const struct {
  const char *placeholder;
  const char *expected;
} kinds[] = {
  [SWITCH] = { "", "yes or no" },
  [DISKS] = { "DIR", "a path" },
  [SIZE] = { "SIZE", "a size, such as 512M, 1.5G or 80%" },
  [RATE] = { "SIZE", "a size a second, such as 100M" },
  [DURATION] = { "DURATION", "a duration, such as 90s, 5m or 1h" },
  [COUNT] = { "N", "a whole number from 1 to " G_STRINGIFY (LARGEST_COUNT) },
  [LEVEL] = { "LEVEL", "error, warning, info or debug" },
  [RESPONSES] = { "LIST",
                  "a list of sequential, strided, model, random, batch, shuffle, epoch, push, compression" },
  [RULE] = { "CLASS:GLOB", "CLASS:GLOB, with a class of dataset, model, tensor, config, log, unknown" },
  [WRITES] = { "MODE", "through, back or collective" },
  [CONFIG] = { "FILE", "a path" },
  [PLACE] = { "DIR", "a path" },
  [PATHS] = { "PATH", "a path on the source, or relative to it" },
  [ADDRESS] = { "HOST:PORT", "HOST:PORT, such as 127.0.0.1:9633 or [::]:9633" },
  [URL] = { "URL", "a URL that starts with http:// or https://" },
  [NAME] = { "NAME", "a name" },
};

static void
clear_rule (void *rule)
{
  g_free (((StokerClassRule *)rule)->glob);
}

StokerOptions *
stoker_options_new (void)
{
  StokerOptions *options = g_new (StokerOptions, 1);
  *options = (StokerOptions){
    .ttl = 60 * STOKER_SECOND,
    .source_timeout = STOKER_FOREVER,
    .idle_timeout = 60 * STOKER_SECOND,
    .drain_timeout = 30 * STOKER_SECOND,
    .fetchers = 64,
    .log_level = G_LOG_LEVEL_WARNING,
    .class_rules = g_array_new (FALSE, FALSE, sizeof (StokerClassRule)),
    .cache_dirs = g_ptr_array_new_with_free_func (g_free),
    .stable = g_ptr_array_new_with_free_func (g_free),
  };
  g_array_set_clear_func (options->class_rules, clear_rule);
  return options;
}

void
stoker_options_free (StokerOptions *options)
{
  g_array_unref (options->class_rules);
  g_ptr_array_unref (options->stable);
  g_strfreev (options->stable_in_source);
  g_ptr_array_unref (options->cache_dirs);
  g_free (options->source);
  g_free (options->mountpoint);
  g_free (options->source_mount);
  g_free (options->metrics);
  g_free (options->bucket.endpoint_url);
  g_free (options->bucket.profile);
  g_strfreev (options->words);
  g_free (options->directory);
  g_strfreev (options->config_lines);
  g_free (options);
}

/* Values */

/* The position of @word in a list of words, or -1. */
static int
position_in (const char *list, const char *word)
{
  g_auto (GStrv) words = g_strsplit (list, " ", -1);
  for (int i = 0; words[i]; i++)
    if (!g_ascii_strcasecmp (words[i], word))
      return i;
  return -1;
}

static gboolean
parse_switch (const char *text, gboolean *value)
{
  int position = position_in ("no yes false true off on 0 1", text);
  *value = position % 2 == 1;
  return position >= 0;
}

static gboolean
parse_level (const char *text, GLogLevelFlags *level)
{
  static const GLogLevelFlags levels[] = { G_LOG_LEVEL_CRITICAL, G_LOG_LEVEL_WARNING, G_LOG_LEVEL_WARNING,
                                           G_LOG_LEVEL_INFO, G_LOG_LEVEL_DEBUG };
  int position = position_in ("error warning warn info debug", text);
  *level = levels[MAX (position, 0)];
  return position >= 0;
}

static guint
response_bit (const char *name)
{
  for (StokerPattern pattern = STOKER_PATTERN_NONE + 1; pattern < STOKER_PATTERN_COUNT; pattern++)
    if (!g_ascii_strcasecmp (name, stoker_pattern_name (pattern)))
      return 1U << pattern;
  int position = position_in ("push compression", name);
  return position < 0 ? 0 : (guint)STOKER_RESPONSE_PUSH << position;
}

static gboolean
parse_responses (const char *text, guint *bits)
{
  g_auto (GStrv) names = g_strsplit_set (text, ", \t", -1);
  for (char **name = names; *name; name++) {
    if (**name && !response_bit (*name))
      return FALSE;
    *bits |= response_bit (*name);
  }
  return TRUE;
}

static gboolean
parse_rule (const char *text, GArray *rules)
{
  g_auto (GStrv) parts = g_strsplit_set (text, ": \t", 2);
  StokerClassRule rule = { 0 };
  if (!parts[0] || !parts[1] || !stoker_class_parse (parts[0], &rule.klass))
    return FALSE;
  const char *glob = stoker_config_unquote (parts[1] + strspn (parts[1], ": \t"));
  if (!*glob)
    return FALSE;
  rule.glob = g_strdup (glob);
  g_array_append_val (rules, rule);
  return TRUE;
}

static gboolean
parse_rate (const char *text, StokerSize *size)
{
  g_autofree char *amount = g_strndup (text, strlen (text) - (g_str_has_suffix (text, "/s") ? 2 : 0));
  return stoker_size_parse (amount, size) && !size->relative;
}

static gboolean
is_address (const char *text)
{
  return g_regex_match_simple ("^(\\[[^][]+\\]|[^][: ]+):[0-9]+$", text, G_REGEX_RAW, 0)
         && g_ascii_string_to_unsigned (strrchr (text, ':') + 1, 10, 1, G_MAXUINT16, NULL, NULL);
}

static gboolean
is_path (const Option *option)
{
  return option->kind == DISKS || option->kind == PLACE || option->kind == PATHS;
}

/* No shell expands the ~ in a file, or after a flag's = sign. */
static char *
from_home (const char *path)
{
  return g_str_equal (path, "~") || g_str_has_prefix (path, "~/")
             ? g_build_filename (g_get_home_dir (), path + 1, NULL)
             : g_strdup (path);
}

static char *
from_directory (const StokerOptions *options, const char *path)
{
  g_autofree char *expanded = from_home (path);
  return g_path_is_absolute (expanded) ? g_steal_pointer (&expanded)
                                       : g_build_filename (options->directory, path, NULL);
}

static gboolean
parse_value (StokerOptions *options, const Option *option, const char *text)
{
  void *field = (char *)options + option->offset;
  guint64 count = 0;
  g_autofree char *path = option->kind == DISKS ? from_directory (options, text) : NULL;
  switch (option->kind) {
  case SWITCH:
    return parse_switch (text, field);
  case DISKS:
    g_ptr_array_add (*(GPtrArray **)field, stoker_path_resolve (path));
    return *text != '\0';
  case WRITES: {
    int position = position_in ("through back collective", text);
    *(StokerWriteMode *)field = MAX (position, 0);
    options->has_writes = TRUE;
    return position >= 0;
  }
  case URL:
  case NAME:
    g_free (*(char **)field);
    *(char **)field = g_strdup (text);
    return option->kind == NAME
               ? *text != '\0'
               : g_regex_match_simple ("^https?://.", text, G_REGEX_RAW | G_REGEX_CASELESS, 0);
  case PLACE: /* left as written: to resolve it could touch a dead mount */
  case ADDRESS:
    g_free (*(char **)field);
    *(char **)field = from_home (text);
    return option->kind == PLACE ? *text != '\0' : is_address (text);
  case PATHS:
    g_ptr_array_add (*(GPtrArray **)field, from_home (text));
    return *text != '\0';
  case SIZE:
    return stoker_size_parse (text, field);
  case RATE:
    return parse_rate (text, field);
  case DURATION:
    return stoker_duration_parse (text, field);
  case COUNT:
    if (!g_ascii_string_to_unsigned (text, 10, 1, LARGEST_COUNT, &count, NULL))
      return FALSE;
    *(guint *)field = count;
    return TRUE;
  case LEVEL:
    return parse_level (text, field);
  case RESPONSES:
    return parse_responses (text, field);
  case RULE:
    return parse_rule (text, options->class_rules);
  default:
    return TRUE;
  }
}

static gboolean
set_value (StokerOptions *options, const Option *option, const char *text, const char *where, GError **error)
{
  if (!text && option->kind != SWITCH)
    return stoker_fail (error, STOKER_ERROR_USAGE, where, "needs %s", kinds[option->kind].expected);
  return parse_value (options, option, text ? text : "yes")
         || stoker_fail (error, STOKER_ERROR_USAGE, where, "'%s' is not %s", text,
                         kinds[option->kind].expected);
}

/* Part of a name, such as "cache", is nearer to that name than to any short one. */
static guint
distance (const char *wanted, const Option *option)
{
  guint edits = stoker_text_distance (wanted, option->name);
  return strlen (wanted) > 2 && strstr (option->name, wanted) ? MIN (edits, 1) : edits;
}

static const Option *
find_option (const char *name, const char *where, GError **error)
{
  g_autofree char *wanted = g_strdelimit (g_ascii_strdown (name, MIN (strlen (name), 64)), "_", '-');
  const Option *nearest = table;
  for (const Option *option = table; option < table + G_N_ELEMENTS (table); option++)
    if (distance (wanted, option) < distance (wanted, nearest))
      nearest = option;
  if (g_str_equal (wanted, nearest->name))
    return nearest;
  stoker_fail (error, STOKER_ERROR_USAGE, where, "unknown option; the nearest is '%s'", nearest->name);
  return NULL;
}

/* The config file */

static gboolean
apply_line (StokerOptions *options, const char *path, guint number, char *text, GError **error)
{
  StokerConfigLine line = stoker_config_split (text);
  if (!line.name)
    return TRUE;
  g_autofree char *where = g_strdup_printf ("%s:%u: %.64s", path, number, line.name);
  const Option *option = find_option (line.name, where, error);
  if (!option)
    return FALSE;
  if (option->kind == CONFIG)
    return stoker_fail (error, STOKER_ERROR_USAGE, where, "one config file cannot name another");
  if (line.has_open_quote)
    return stoker_fail (error, STOKER_ERROR_USAGE, where, "a quote is not closed");
  if (is_path (option) && line.value && g_regex_match_simple ("\\$[{A-Z]", line.value, G_REGEX_RAW, 0))
    return stoker_fail (error, STOKER_ERROR_USAGE, where,
                        "variables are not expanded here; write the path out, or give --%s", option->name);
  return set_value (options, option, line.value, where, error);
}

static gboolean
apply_config (StokerOptions *options, const char *path, GError **error)
{
  g_autofree char *place = g_str_equal (path, "-") ? g_strdup (path) : from_directory (options, path);
  options->config_was_stream =
      g_regex_match_simple ("^(-$|/dev/(fd/|stdin)|/proc/self/)", place, G_REGEX_RAW, 0);
  if (!options->config_lines)
    options->config_lines = stoker_lines_read (place, LARGEST_CONFIG, error);
  g_auto (GStrv) lines = g_strdupv (options->config_lines);
  for (guint i = 0; lines && lines[i]; i++)
    if (!apply_line (options, path, i + 1, lines[i], error))
      return FALSE;
  return lines != NULL;
}

/* Flags */

/* With no @options it only finds the config file; otherwise it does all but that. */
static gboolean
scan_flags (StokerOptions *options, char **words, const char **config, GPtrArray *operands, GError **error)
{
  for (gboolean only_operands = FALSE; *words; words++) {
    if (!only_operands && g_str_equal (*words, "--")) {
      only_operands = TRUE;
      continue;
    }
    if (only_operands || **words != '-' || !(*words)[1]) {
      if (options)
        g_ptr_array_add (operands, *words);
      continue;
    }

    const char *equals = strchr (*words, '=');
    g_autofree char *flag = g_strndup (*words, strcspn (*words, "="));
    const Option *option = find_option (flag + strspn (flag, "-"), flag, error);
    if (!option)
      return FALSE;
    /* An unset variable, as in `--cache-dir $DIR --read-only`, must not make a value of the next flag. */
    gboolean takes_next = option->kind != SWITCH && words[1] && !g_str_has_prefix (words[1], "--");
    const char *value = equals ? equals + 1 : takes_next ? *++words : NULL;
    if (option->kind == CONFIG)
      *config = value;
    if (options && !set_value (options, option, value, flag, error))
      return FALSE;
  }
  return TRUE;
}

static gboolean
check_bucket (const StokerOptions *options, const GPtrArray *operands, GError **error)
{
  const StokerS3Access *access = &options->bucket;
  const char *for_bucket = access->endpoint_url  ? "--endpoint-url"
                           : access->profile     ? "--profile"
                           : access->is_unsigned ? "--no-sign-request"
                                                 : NULL;
  if (operands->len && !options->is_bucket && for_bucket)
    return stoker_fail (error, STOKER_ERROR_USAGE, for_bucket,
                        "needs a source of the form s3://BUCKET[/PREFIX]");
  if (operands->len > 1 && stoker_path_is_bucket (operands->pdata[1]))
    return stoker_fail (error, STOKER_ERROR_USAGE, operands->pdata[1], "a bucket can only be the source");
  if (options->is_bucket && options->has_writes)
    return stoker_fail (error, STOKER_ERROR_USAGE, "--writes", "a bucket is mounted read-only");
  if (options->is_bucket && options->source_mount)
    return stoker_fail (error, STOKER_ERROR_USAGE, "--source-mount", "a bucket is on no filesystem");
  return TRUE;
}

static gboolean
check_together (const StokerOptions *options, GError **error)
{
  for (guint i = 0, first = 0; i < options->cache_dirs->len; i++)
    if (g_ptr_array_find_with_equal_func (options->cache_dirs, options->cache_dirs->pdata[i], g_str_equal,
                                          &first)
        && first < i)
      return stoker_fail (error, STOKER_ERROR_USAGE, options->cache_dirs->pdata[i],
                          "is given twice as --cache-dir");
  if (options->writes != STOKER_WRITES_THROUGH && options->read_only)
    return stoker_fail (error, STOKER_ERROR_USAGE, "--writes", "cannot go with --read-only or --immutable");
  if (options->writes != STOKER_WRITES_THROUGH
      && stoker_size_resolve (&options->cache_size, G_MAXINT64, G_MAXUINT64) < STOKER_MIB)
    return stoker_fail (error, STOKER_ERROR_USAGE, "--writes",
                        "back and collective need a --cache-size of 1M or more");
  if (options->writes != STOKER_WRITES_THROUGH && !options->cache_dir)
    return stoker_fail (error, STOKER_ERROR_USAGE, "--writes",
                        "back and collective need a --cache-dir on a local disk, chosen to outlive the job");
  if (options->acl && !options->allow_other)
    return stoker_fail (error, STOKER_ERROR_USAGE, "--acl",
                        "needs --allow-other; on one user's mount the source's ACLs hold without it");
  if (options->follow_symlinks && options->allow_other)
    return stoker_fail (
        error, STOKER_ERROR_USAGE, "--follow-symlinks",
        "cannot be used with --allow-other: a link could lead other users to the daemon's files");
  return TRUE;
}

gboolean
stoker_options_parse (StokerOptions *options, char **words, GPtrArray *operands, GError **error)
{
  const char *config = NULL;
  if (!options->directory)
    options->directory = g_get_current_dir ();
  if (!scan_flags (NULL, words, &config, NULL, error) || (config && !apply_config (options, config, error)))
    return FALSE;

  /* The first rule that matches wins, so the flags' go before the file's. */
  gsize rule_count = 0;
  g_autofree StokerClassRule *from_file = g_array_steal (options->class_rules, &rule_count);
  guint dirs_from_file = options->cache_dirs->len;
  gboolean parsed = scan_flags (options, words, &config, operands, error);
  g_array_append_vals (options->class_rules, from_file, rule_count);
  if (!parsed)
    return FALSE;

  /* The flags' cache directories replace the file's. */
  if (options->cache_dirs->len > dirs_from_file)
    g_ptr_array_remove_range (options->cache_dirs, 0, dirs_from_file);
  options->cache_dir = options->cache_dirs->len ? options->cache_dirs->pdata[0] : NULL;
  options->words = g_strdupv (words);
  if (!operands->len && options->source)
    g_ptr_array_add (operands, options->source);
  if (operands->len == 1 && options->mountpoint)
    g_ptr_array_add (operands, options->mountpoint);

  options->is_bucket = operands->len && stoker_path_is_bucket (operands->pdata[0]);
  options->read_only |= options->immutable || options->is_bucket;
  return check_bucket (options, operands, error) && check_together (options, error);
}

/* Comparing */

static guint64
hash_text (const char *text, guint64 seed)
{
  return stoker_hash (text ? text : "", text ? strlen (text) : 0, seed);
}

static guint64
hash_value (const Option *option, const void *field, guint64 seed)
{
  const StokerSize *size = field;
  switch (option->kind) {
  case DISKS:
    for (guint i = 0; i < (*(GPtrArray *const *)field)->len; i++)
      seed = hash_text ((*(GPtrArray *const *)field)->pdata[i], seed);
    return seed;
  case ADDRESS:
  case URL:
  case NAME:
    return hash_text (*(char *const *)field, seed);
  case SIZE:
  case RATE:
    return stoker_hash_pair (stoker_size_resolve (size, G_MAXINT64, G_MAXUINT64), seed);
  case DURATION:
    return stoker_hash (field, sizeof (gint64), seed);
  case SWITCH:
  case COUNT:
  case RESPONSES:
  case WRITES:
    return stoker_hash (field, sizeof (guint), seed);
  default:
    return seed;
  }
}

guint64
stoker_options_fingerprint (const StokerOptions *options)
{
  guint64 hash = 0;
  for (const Option *option = table; option < table + G_N_ELEMENTS (table); option++)
    if (options->is_bucket || option->offset - FIELD (bucket) >= sizeof options->bucket)
      hash = hash_value (option, (const char *)options + option->offset, hash);
  for (guint i = 0; i < options->class_rules->len; i++) {
    const StokerClassRule *rule = &g_array_index (options->class_rules, StokerClassRule, i);
    hash = hash_text (rule->glob, hash + rule->klass);
  }
  for (guint i = 0; i < options->stable->len; i++)
    hash = hash_text (options->stable->pdata[i], hash);
  return hash;
}

guint64
stoker_options_hash_environment (const StokerOptions *options, guint64 seed)
{
  for (char **variable = environ; options->is_bucket && *variable; variable++)
    if (g_str_has_prefix (*variable, "AWS_") || g_str_has_prefix (*variable, "HOME="))
      seed += hash_text (*variable, 0);
  return seed;
}

const char *
stoker_options_fixed_difference (const StokerOptions *a, const StokerOptions *b)
{
  static const char fixed[] =
      "source mountpoint cache-dir read-only immutable allow-other follow-symlinks "
      "writes no-restart no-list-views acl noexec endpoint-url profile no-sign-request";
  for (const Option *option = table; option < table + G_N_ELEMENTS (table); option++) {
    const void *first = (const char *)a + option->offset, *second = (const char *)b + option->offset;
    if (position_in (fixed, option->name) >= 0
        && (option->kind == PLACE ? g_strcmp0 (*(char *const *)first, *(char *const *)second) != 0
                                  : hash_value (option, first, 0) != hash_value (option, second, 0)))
      return option->name;
  }
  return NULL;
}

void
stoker_options_print_help (FILE *stream)
{
  for (const Option *option = table; option < table + G_N_ELEMENTS (table); option++) {
    g_autofree char *flag = g_strdup_printf ("--%s %s", option->name, kinds[option->kind].placeholder);
    fprintf (stream, "  %-27s %s\n", flag, option->help);
  }
}
