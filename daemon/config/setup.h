/* What a mount was made with, as each serving process learns it. */
#pragma once

#include "cache/model/links.h"
#include "daemon/config/options.h"

/* Kinds of StokerStoredFd. */
#define STOKER_STORED_SETUP "setup"
#define STOKER_STORED_DEVICE "device"
#define STOKER_STORED_SOURCE "source"
#define STOKER_STORED_CONTROL "control"
#define STOKER_STORED_CACHE_LOCK "cache-lock"
#define STOKER_STORED_HOLDER "holder"

typedef struct {
  StokerOptions *options;
  StokerPlaces places;
  guint64 source_fingerprint;
  char *name;      /* in the mount table, and of the control socket */
  char *cache_dir; /* the default one that was taken, or NULL */
  char *program;   /* the path that it was run by, where an upgrade would put another */
  gboolean logs_to_stderr;
  gboolean is_shared; /* it ends with its last holder */
  guint64 share_key;
} StokerSetup;

/* Returns a memfd, or -1. */
int stoker_setup_save (const StokerSetup *setup);
gboolean stoker_setup_load (StokerSetup *setup, int fd, GError **error);
