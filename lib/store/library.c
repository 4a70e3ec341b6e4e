/* What lets a program use the library without GLib. */
#include "lib/base/base.h"

#include <stoker.h>

const char *
stoker_version (void)
{
  return STOKER_VERSION;
}

void
stoker_free (void *memory)
{
  g_free (memory);
}

StokerErrorCode
stoker_error_code (const StokerError *error)
{
  return error->domain == STOKER_ERROR ? error->code : STOKER_ERROR_FAILED;
}

const char *
stoker_error_message (const StokerError *error)
{
  return error->message;
}

void
stoker_error_free (StokerError *error)
{
  g_clear_error (&error);
}
