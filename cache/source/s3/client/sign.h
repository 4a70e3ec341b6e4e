/* Signature Version 4, for where libcurl's own signer will not do. */
#pragma once

#include "cache/source/s3/client/http.h"

#define STOKER_S3_EMPTY_SHA256 "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

/* With this, a HEAD needs the right to decrypt an object that has a checksum, as a GET does. */
#define STOKER_S3_CHECKSUM_MODE "x-amz-checksum-mode:ENABLED"
#define STOKER_FORM_TYPE "content-type:application/x-www-form-urlencoded"

/* Before 7.88, as on RHEL 9, it leaves out the host's port or the x-amz- headers, which S3 wants signed.
 * From 8.14 to 8.18, as on Debian 13, it takes %2B in a query for a space, and a listing's token often has
 * one. */
static inline gboolean
stoker_libcurl_signs_right (guint version)
{
  return (version >= 0x075800 && version < 0x080e00) || version >= 0x081300;
}

/* Since 8.21 it sends other characters of a key's ID as %XX, though the ID is no part of a URL. */
static inline gboolean
stoker_libcurl_sends_id (const char *id)
{
  return !id[strspn (id, G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS "-._~")];
}

/* Returns the Host, x-amz-date and Authorization lines for a request made at @seconds since 1970. They cover
 * what the caller adds: x-amz-security-token; STOKER_FORM_TYPE with a body, and x-amz-content-sha256 without;
 * and STOKER_S3_CHECKSUM_MODE for a HEAD. */
GStrv stoker_s3_sign (const StokerHttpRequest *request, gint64 seconds);
