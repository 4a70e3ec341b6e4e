/* Signature Version 4, for where libcurl's own signer will not do. That of RHEL 9 and Ubuntu 22.04 signs
 * neither the host's port nor the x-amz- headers, and S3 refuses a request with either left out. */
#pragma once

#include "cache/source/s3/client/http.h"

#define STOKER_S3_EMPTY_SHA256 "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

/* Returns the Host, x-amz-date and Authorization lines for a request without a body, made at @seconds since
 * 1970. They cover x-amz-content-sha256 and x-amz-security-token, which the caller adds. */
GStrv stoker_s3_sign (const StokerHttpRequest *request, gint64 seconds);
