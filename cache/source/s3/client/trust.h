/* One set of trusted certificates for all connections.
 *
 * libcurl reads its bundle for each connection, which takes OpenSSL 3 longer than hundreds of requests do. So
 * the set with which it first verified a server is kept, and later connections verify against that and read
 * nothing. If anything goes wrong here, they have no certificate to trust, and fail. Any thread may call. */
#pragma once

#include <glib.h>

typedef struct StokerTrust StokerTrust;

/* @libcurl is from dlopen(), and @tls is the name and version of its TLS library. Returns NULL if each
 * connection has to read for itself. */
StokerTrust *stoker_trust_new (void *libcurl, const char *tls);
void stoker_trust_free (StokerTrust *trust);

/* Is there a set yet? Once there is, it stays. */
gboolean stoker_trust_is_ready (StokerTrust *trust);
/* Makes a new connection's SSL_CTX verify against the set. */
void stoker_trust_apply (StokerTrust *trust, void *context);

/* Keeps the SSL_CTX of a connection that reads for itself, and returns it. */
void *stoker_trust_hold (StokerTrust *trust, void *context);
/* Lets go of it, or takes its set if it @has_verified a server. @context may be NULL. */
void stoker_trust_release (StokerTrust *trust, void *context, gboolean has_verified);
