/* The files are read as botocore reads them, with Python's configparser, but also with what the other SDKs
 * allow or people add: comments after a value, and quotes around it. No error quotes a line, which may hold a
 * secret. */
#include "cache/source/s3/client/profile.h"

#include "lib/base/base.h"
#include "lib/base/lines.h"

#define LONGEST_LINE (64 * STOKER_KIB)

typedef struct {
  const char *path;
  const char *kind, *name; /* of the section that is wanted; the kind is "" in the file of credentials */
  const char *prefix;      /* for the names in @values */
  GHashTable *values;

  gboolean is_inside, was_found, was_misnamed;
  char *parent; /* the last name without a value, under which deeper lines are nested */
  gsize parent_indent;
} Reader;

static char *
unquote (char *text)
{
  gsize length = strlen (text);
  if (length < 2 || !strchr ("\"'", *text) || text[length - 1] != *text)
    return text;
  text[length - 1] = '\0';
  return text + 1;
}

static char *
without_comment (char *value)
{
  for (char *at = value; *at; at++)
    if (g_ascii_isspace (*at) && (at[1] == '#' || at[1] == ';')) {
      *at = '\0';
      break;
    }
  return unquote (g_strstrip (value));
}

static void
enter_section (Reader *reader, char *title)
{
  const char *kind = "";
  char *name = g_strstrip (title);
  gsize word = strcspn (name, " \t");
  if (name[word] && !g_str_equal (name, reader->name)) {
    kind = name;
    name[word] = '\0';
    name = unquote (g_strchug (name + word + 1));
  }
  gboolean has_name = g_str_equal (name, reader->name);
  gboolean is_default = !*kind && g_str_equal (name, "default") && g_str_equal (reader->kind, "profile");
  reader->is_inside = has_name && (g_str_equal (kind, reader->kind) || is_default);
  reader->was_found |= reader->is_inside;
  reader->was_misnamed |= has_name && !reader->is_inside && (!*kind || g_str_equal (kind, "profile"));
  g_clear_pointer (&reader->parent, g_free);
}

static gboolean
read_line (char *line, guint64 number, void *data, GError **error)
{
  Reader *reader = data;
  gsize indent = strspn (line, " \t");
  char *text = g_strchomp (line + indent);
  if (!*text || *text == '#' || *text == ';')
    return TRUE;
  char *end = *text == '[' ? strchr (text, ']') : strpbrk (text, "=:");
  if (!end && (*text == '[' || reader->is_inside))
    return stoker_fail (error, STOKER_ERROR_USAGE, reader->path,
                        "line %" G_GUINT64_FORMAT " is neither [section] nor name = value", number);
  if (end)
    *end = '\0';
  if (*text == '[')
    enter_section (reader, text + 1);
  if (*text == '[' || !reader->is_inside)
    return TRUE;

  g_autofree char *name = g_ascii_strdown (g_strchomp (text), -1);
  const char *value =
      g_str_equal (name, "credential_process") ? g_strchug (end + 1) : without_comment (end + 1);
  if (indent <= reader->parent_indent)
    g_clear_pointer (&reader->parent, g_free);
  if (*value) {
    char *whole = reader->parent ? g_strconcat (reader->prefix, reader->parent, ".", name, NULL)
                                 : g_strconcat (reader->prefix, name, NULL);
    g_hash_table_replace (reader->values, whole, g_strdup (value));
  } else if (!reader->parent) {
    reader->parent = g_steal_pointer (&name);
    reader->parent_indent = indent;
  }
  return TRUE;
}

static gboolean
read_section (Reader *reader, GError **error)
{
  gboolean is_read = !g_file_test (reader->path, G_FILE_TEST_IS_REGULAR)
                     || stoker_lines_visit (reader->path, LONGEST_LINE, "is this one of AWS's files?",
                                            read_line, reader, error);
  g_clear_pointer (&reader->parent, g_free);
  return is_read;
}

static const char *
variable_or (const char *variable, const char *fallback)
{
  const char *value = variable ? g_getenv (variable) : NULL;
  return value && *value ? value : fallback;
}

static char *
resolve (const char *path)
{
  if (!path || *path == '/')
    return g_strdup (path);
  return g_str_has_prefix (path, "~/")
             ? g_build_filename (g_get_home_dir (), path + 2, NULL)
             : g_build_filename (variable_or (STOKER_PROFILE_DIRECTORY, "."), path, NULL);
}

StokerProfile *
stoker_profile_load (const char *name, GError **error)
{
  g_autoptr (StokerProfile) profile = g_new0 (StokerProfile, 1);
  profile->name =
      g_strdup (name ? name : variable_or ("AWS_PROFILE", variable_or ("AWS_DEFAULT_PROFILE", "default")));
  profile->credentials = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, g_free);
  profile->config = g_hash_table_new_full (g_str_hash, g_str_equal, g_free, g_free);

  g_autofree char *keys_path = resolve (variable_or ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"));
  g_autofree char *config_path = resolve (variable_or ("AWS_CONFIG_FILE", "~/.aws/config"));
  Reader keys = {
    .path = keys_path, .kind = "", .name = profile->name, .prefix = "", .values = profile->credentials
  };
  Reader config = {
    .path = config_path, .kind = "profile", .name = profile->name, .prefix = "", .values = profile->config
  };
  if (!read_section (&keys, error) || !read_section (&config, error))
    return NULL;

  g_autofree char *subject = g_strconcat ("profile ", profile->name, NULL);
  if (!keys.was_found && !config.was_found && !g_str_equal (profile->name, "default")) {
    if (keys.was_misnamed || config.was_misnamed)
      stoker_fail (error, STOKER_ERROR_USAGE, subject, "its section in %s must be headed [%s%s]",
                   config.was_misnamed ? config_path : keys_path, config.was_misnamed ? "profile " : "",
                   profile->name);
    else
      stoker_fail (error, STOKER_ERROR_USAGE, subject, "not found in %s or %s", config_path, keys_path);
    return NULL;
  }

  Reader services = { .path = config_path,
                      .kind = "services",
                      .name = stoker_profile_get (profile, NULL, "services"),
                      .prefix = "services.",
                      .values = profile->config };
  if (services.name && !read_section (&services, error))
    return NULL;
  if (services.name && !services.was_found) {
    stoker_fail (error, STOKER_ERROR_USAGE, subject, "%s has no [services %s]", config_path, services.name);
    return NULL;
  }
  return g_steal_pointer (&profile);
}

void
stoker_profile_free (StokerProfile *profile)
{
  g_hash_table_destroy (profile->credentials);
  g_hash_table_destroy (profile->config);
  g_free (profile->name);
  g_free (profile);
}

const char *
stoker_profile_get (const StokerProfile *profile, const char *variable, const char *name)
{
  const char *value = name ? g_hash_table_lookup (profile->credentials, name) : NULL;
  return variable_or (variable, name && !value ? g_hash_table_lookup (profile->config, name) : value);
}

gboolean
stoker_profile_is_true (const StokerProfile *profile, const char *variable, const char *name)
{
  const char *value = stoker_profile_get (profile, variable, name);
  return value && !g_ascii_strcasecmp (value, "true");
}

char *
stoker_profile_get_path (const StokerProfile *profile, const char *variable, const char *name)
{
  return resolve (stoker_profile_get (profile, variable, name));
}

gboolean
stoker_profile_has_keys (GHashTable *file)
{
  return g_hash_table_contains (file, "aws_access_key_id")
         || g_hash_table_contains (file, "aws_secret_access_key");
}
