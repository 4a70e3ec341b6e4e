/* The places where credentials are found, in the order of AWS's tools. The first that is configured is the
 * only one that is ever asked: its failure is an error, and never a reason to try the next. */
#pragma once

#include "cache/source/s3/client/endpoint.h"

typedef struct StokerProvider StokerProvider;

/* Takes @profile, even if it fails, and borrows the others. A profile that @is_forced goes before the
 * environment. */
StokerProvider *stoker_provider_choose (StokerProfile *profile, gboolean is_forced,
                                        const StokerEndpoint *endpoint, StokerHttp *http, GError **error);
void stoker_provider_free (StokerProvider *provider);

const char *stoker_provider_origin (const StokerProvider *provider);
/* One thread at a time; may block. @role, if not NULL, is set to what all keys with these rights have in
 * common, which may be secret. */
StokerS3Keys *stoker_provider_fetch (StokerProvider *provider, char **role, GError **error);

/* @keys may be NULL. */
void stoker_s3_keys_unref (StokerS3Keys *keys);
G_DEFINE_AUTOPTR_CLEANUP_FUNC (StokerS3Keys, stoker_s3_keys_unref)
