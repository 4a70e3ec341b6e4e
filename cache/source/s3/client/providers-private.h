/* The inside of a provider, which choice.c sets up and providers.c asks. */
#pragma once

#include "cache/source/s3/client/providers.h"

typedef enum {
  STOKER_WAY_ENVIRONMENT,
  STOKER_WAY_PROFILE,
  STOKER_WAY_PROCESS,
  STOKER_WAY_WEB_IDENTITY,
  STOKER_WAY_ROLE,
  STOKER_WAY_CONTAINER,
  STOKER_WAY_INSTANCE,
} StokerWay;

struct StokerProvider {
  StokerWay way;
  char *origin; /* the subject of its errors */
  StokerProfile *profile;
  StokerProvider *signer; /* whose keys assume the profile's role; owned, or NULL */
  const StokerEndpoint *endpoint;
  StokerHttp *http;
  gboolean uses_variables; /* for web identity */
  gboolean is_last_resort; /* nothing was configured */

  /* These are of the last answer. */
  char *role; /* NULL where the keys come with none */
  guint64 holder;
  gboolean do_keys_expire, has_answered;
};

/* @last, which may be NULL, is why the last resort failed. */
void stoker_provider_say_none_found (const StokerProvider *self, const GError *last, GError **error);
