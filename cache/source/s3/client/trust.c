#include "cache/source/s3/client/trust.h"

#include <dlfcn.h>

#include "lib/base/base.h"

/* The functions and this number are the same in every OpenSSL since 1.1. */
#define SSL_CTRL_SET_VERIFY_CERT_STORE 106

struct StokerTrust {
  int (*ref) (void *context);
  void (*unref) (void *context);
  void *(*store_of) (const void *context);
  long (*control) (void *context, int command, long number, void *pointer);
  _Atomic (void *) first; /* the context whose set all use; set once */
};

/* A proxy that speaks TLS has a context too, with other certificates, and libcurl does not say whose it is.
 */
static gboolean
has_tls_proxy (void)
{
  static const char *const variables[] = { "http_proxy", "https_proxy", "HTTPS_PROXY", "all_proxy",
                                           "ALL_PROXY" };
  for (gsize i = 0; i < G_N_ELEMENTS (variables); i++) {
    const char *proxy = g_getenv (variables[i]);
    if (proxy && !g_ascii_strncasecmp (proxy, "https:", strlen ("https:")))
      return TRUE;
  }
  return FALSE;
}

StokerTrust *
stoker_trust_new (void *libcurl, const char *tls)
{
  if (!tls || !g_str_has_prefix (tls, "OpenSSL/") || strchr (tls, '(') || has_tls_proxy ())
    return NULL;
  g_autofree StokerTrust *trust = g_new0 (StokerTrust, 1);
  trust->ref = dlsym (libcurl, "SSL_CTX_up_ref");
  trust->unref = dlsym (libcurl, "SSL_CTX_free");
  trust->store_of = dlsym (libcurl, "SSL_CTX_get_cert_store");
  trust->control = dlsym (libcurl, "SSL_CTX_ctrl");
  return trust->ref && trust->unref && trust->store_of && trust->control ? g_steal_pointer (&trust) : NULL;
}

void
stoker_trust_free (StokerTrust *trust)
{
  stoker_trust_release (trust, trust->first, FALSE);
  g_free (trust);
}

gboolean
stoker_trust_is_ready (StokerTrust *trust)
{
  return trust->first != NULL;
}

void
stoker_trust_apply (StokerTrust *trust, void *context)
{
  trust->control (context, SSL_CTRL_SET_VERIFY_CERT_STORE, 1, trust->store_of (trust->first));
}

void *
stoker_trust_hold (StokerTrust *trust, void *context)
{
  return trust->ref (context) ? context : NULL;
}

void
stoker_trust_release (StokerTrust *trust, void *context, gboolean has_verified)
{
  void *none = NULL;
  if (context && !(has_verified && atomic_compare_exchange_strong (&trust->first, &none, context)))
    trust->unref (context);
}
