/* AWS's settings: the environment, and one profile of ~/.aws/config and ~/.aws/credentials. A profile never
 * changes once it is loaded. */
#pragma once

#include <glib.h>

/* Relative paths start from the directory that this variable names, if it is set. */
#define STOKER_PROFILE_DIRECTORY "STOKER_S3_DIRECTORY"

/* Names are in lower case. One that is nested reads "s3.addressing_style", and one of the profile's
 * [services] section "services.s3.endpoint_url". */
typedef struct {
  char *name;
  GHashTable *credentials, *config; /* of each file: name -> value */
} StokerProfile;

/* With @name NULL it is the environment's choice. Only "default" may be absent. */
StokerProfile *stoker_profile_load (const char *name, GError **error);
void stoker_profile_free (StokerProfile *profile);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerProfile, stoker_profile_free)

/* The value of @variable, or else of @name in the profile, or NULL. Either may be NULL; empty is unset. */
const char *stoker_profile_get (const StokerProfile *profile, const char *variable, const char *name);
gboolean stoker_profile_is_true (const StokerProfile *profile, const char *variable, const char *name);
/* The same for a setting that names a file, where ~/ is the home directory. */
char *stoker_profile_get_path (const StokerProfile *profile, const char *variable, const char *name);
/* @file is one of a profile's two. */
gboolean stoker_profile_has_keys (GHashTable *file);
