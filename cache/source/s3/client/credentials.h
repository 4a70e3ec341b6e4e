/* The keys in use, and their renewal.
 *
 * - Any thread may call. A request starts a renewal, so an idle mount asks nobody.
 * - A thread of its own asks the provider, well before they expire, while requests go on with the old ones.
 * - A failure leaves the old ones in use for as long as they last. */
#pragma once

#include "cache/source/s3/client/providers.h"

typedef struct StokerS3Credentials StokerS3Credentials;

/* Takes @provider, even if it fails, and asks it for the first keys. */
StokerS3Credentials *stoker_s3_credentials_new (StokerProvider *provider, GError **error);
void stoker_s3_credentials_free (StokerS3Credentials *credentials);

const char *stoker_s3_credentials_identity (const StokerS3Credentials *credentials);
const char *stoker_s3_credentials_origin (const StokerS3Credentials *credentials);
guint64 stoker_s3_credentials_holder (const StokerS3Credentials *credentials);

/* Fails if they have expired and there are no new ones yet. */
StokerS3Keys *stoker_s3_credentials_get (StokerS3Credentials *credentials, gint64 deadline, GError **error);
/* The server has refused @keys. Returns TRUE if there are others now. */
gboolean stoker_s3_credentials_replace (StokerS3Credentials *credentials, const StokerS3Keys *keys,
                                        gint64 deadline);
