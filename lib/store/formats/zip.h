/* Zip archives, with zip64: read for .npz, and laid out for .pt. */
#pragma once

#include "lib/store/layout.h"

#define STOKER_MAX_ZIP_DIRECTORY (64 * STOKER_MIB)

typedef struct {
  char *name;
  guint64 header_offset, stored_size, size;
  guint32 crc;
  gboolean deflated;
} StokerZipMember;

/* The members of the archive at @fd, from its central directory. */
GArray *stoker_zip_list (int fd, guint64 file_size, const char *subject, GError **error);
/* Where a member's stored bytes begin, all of which lie in the file. */
gboolean stoker_zip_locate (int fd, guint64 file_size, const StokerZipMember *member, guint64 *offset,
                            const char *subject, GError **error);

/* Takes the next bytes of a member. */
typedef gboolean (*StokerZipSink) (const void *bytes, gsize size, guint64 offset, void *data, GError **error);
/* Unpacks the first @limit bytes of the member that is stored at @offset. If that is all, checks its CRC. */
gboolean stoker_zip_unpack (int fd, guint64 offset, const StokerZipMember *member, guint64 limit,
                            StokerZipSink sink, void *data, const char *subject, GError **error);

/* An archive of stored members, each aligned to 64 bytes. */
typedef struct {
  StokerView *view;
  GString *directory;
  guint64 count;
} StokerZipLayout;

/* The caller then adds the member's @size bytes to the view. */
void stoker_zip_begin_member (StokerZipLayout *zip, const char *name, guint64 size, guint32 crc);
void stoker_zip_end (StokerZipLayout *zip);
