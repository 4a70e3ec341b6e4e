#include "daemon/config/config.h"

char *
stoker_config_unquote (char *text)
{
  gsize length = strlen (g_strstrip (text));
  if (length < 2 || (*text != '"' && *text != '\'') || text[length - 1] != *text)
    return text;
  text[length - 1] = '\0';
  return text + 1;
}

/* A # or a ; starts a comment where it follows space, outside quotes. FALSE if a quote is left open. */
static gboolean
cut_comment (char *line)
{
  char quote = '\0';
  for (char *at = line; *at; at++) {
    gboolean starts_word = at == line || g_ascii_isspace (at[-1]);
    if (!quote && (*at == '#' || *at == ';') && starts_word) {
      *at = '\0';
      break;
    }
    if (quote && *at == quote)
      quote = '\0';
    else if (!quote && (*at == '"' || *at == '\'') && (starts_word || strchr ("=:", at[-1])))
      quote = *at;
  }
  return !quote;
}

/* A line copied from a web page may have no-break spaces. One inside a word may be part of a name. */
static void
blank_no_break_spaces (char *line)
{
  for (char *at = line; (at = strstr (at, "\xc2\xa0")); at += 2)
    if (at == line || strchr (" \t=:", at[-1]) || strchr (" \t=:#", at[2]))
      at[0] = at[1] = ' ';
}

StokerConfigLine
stoker_config_split (char *text)
{
  blank_no_break_spaces (text);
  StokerConfigLine line = { .has_open_quote = !cut_comment (text) };
  if (!*g_strstrip (text))
    return line;

  line.name = text + (g_str_has_prefix (text, "--") ? 2 : 0);
  char *end = line.name + strcspn (line.name, "=: \t");
  char *rest = end + strspn (end, " \t");
  if (*rest)
    line.value = stoker_config_unquote (rest + (*rest == '=' || *rest == ':'));
  *end = '\0';
  return line;
}
