/* What a reply that is no success means, and the line that says so. */
#pragma once

#include "cache/source/s3/client/http.h"

typedef enum {
  STOKER_REMEDY_NONE,
  STOKER_REMEDY_RETRY,
  STOKER_REMEDY_SLOW_DOWN, /* and retry */
  STOKER_REMEDY_OTHER_KEYS,
  STOKER_REMEDY_OTHER_REGION, /* the refusal's */
} StokerRemedy;

typedef struct {
  int result; /* a negative errno, for when no remedy helps */
  StokerRemedy remedy;
  char region[STOKER_REGION_SIZE];
  char line[800];
} StokerRefusal;

/* @origin is where the request's keys were found. */
void stoker_refusal_judge (StokerRefusal *refusal, const StokerHttpRequest *request,
                           const StokerHttpReply *reply, const char *origin);
void stoker_refusal_set (StokerRefusal *refusal, int result, StokerRemedy remedy, const char *format, ...)
    G_GNUC_PRINTF (4, 5);

/* These two suit any of AWS's services. */

gboolean stoker_reply_may_pass (const StokerHttpReply *reply);
/* The server's own words, with the two secrets blotted out; either may be NULL. */
char *stoker_reply_describe (const StokerHttpReply *reply, const char *secret, const char *token);
