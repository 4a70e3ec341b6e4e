#pragma once

#include "cache/model/attr.h"
#include "cache/model/classify.h"

/* One version of a file, and a path at which it was seen. */
typedef struct {
  const char *path;
  StokerContent content;
  guint64 ino;
  guint16 device;
  StokerClass klass;
} StokerFileInfo;
