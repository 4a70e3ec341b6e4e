/* The hangs and errors that the settings ask for. */
#pragma once

#include <sys/types.h>

#include "nodes.h"
#include "state.h"

typedef struct {
  ShareCall call;
  pid_t caller; /* a thread */
  const ShareNode *node;
  const char *name; /* in node, or NULL for node itself */
} ShareRequest;

/* Keeps hangs and errors to the paths that match the glob @pattern. */
void share_faults_limit (const char *pattern);
bool share_faults_spare (const ShareRequest *request);

/* Counts a call and waits out any hang. Returns 0, the injected negative errno, or -EINTR if the caller
 * was killed during a hang. */
int share_faults_admit (const ShareRequest *request);

/* Takes up to @size bytes of the space that is left. Returns how many, or -ENOSPC. */
ssize_t share_faults_take_space (size_t size);
