/* The errors of libstoker. stoker.h includes this. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#define STOKER_API __attribute__ ((visibility ("default")))

/* This is GLib's GError, so a program that uses GLib may pass one. */
typedef struct _GError StokerError;

typedef enum {
  STOKER_ERROR_FAILED,      /* a system call failed */
  STOKER_ERROR_USAGE,       /* the arguments are wrong; nothing has changed */
  STOKER_ERROR_BUSY,        /* another process holds what is needed */
  STOKER_ERROR_NOT_FOUND,   /* no such store, generation, tensor, block or attribute */
  STOKER_ERROR_CONFLICT,    /* another committer came first, or a delta's base is stale */
  STOKER_ERROR_DAMAGED,     /* a file is malformed, truncated or missing, or fails its checksum */
  STOKER_ERROR_UNSUPPORTED, /* a newer format, a type that cannot be stored, or input past a limit */
} StokerErrorCode;

STOKER_API StokerErrorCode stoker_error_code (const StokerError *error);
/* One line that names the path or the tensor, and the cause. */
STOKER_API const char *stoker_error_message (const StokerError *error);
STOKER_API void stoker_error_free (StokerError *error);

#ifdef __cplusplus
}
#endif
