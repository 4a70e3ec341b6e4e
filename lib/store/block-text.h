/* The text files of a bigfile block: `header` and `attr-v2`, and the older `attr`. */
#pragma once

#include "lib/store/io.h"

#define STOKER_MAX_BLOCK_TEXT (64 * STOKER_MIB)
#define STOKER_MAX_BLOCK_FILES 0x100000
#define STOKER_MAX_ATTRIBUTES 10000

/* One of bigfile's types. */
typedef struct {
  gboolean big_endian;
  char kind;
  guint width;
  char text[8]; /* "<f4" */
} StokerItemType;

gboolean stoker_item_type_parse (const char *text, StokerItemType *type);
/* Upstream gives attributes any kind and width, and its Python package spells text "a1". That has the kind S.
 */
gboolean stoker_attribute_type_parse (const char *text, StokerItemType *type);

typedef struct {
  guint64 rows;
  guint32 sum;
} StokerBlockFile;

typedef struct {
  StokerItemType type;
  guint64 nmemb;
  GArray *files; /* of StokerBlockFile */
} StokerBlockHeader;

/* bigfile's checksum. */
guint32 stoker_byte_sum (const void *data, gsize size);

GString *stoker_block_header_format (const StokerBlockHeader *header);
/* @text ends in a NUL. Fills in @header, whose array exists. The block's size is then below 2^60 bytes. */
gboolean stoker_block_header_parse (const char *text, StokerBlockHeader *header, const char *subject,
                                    GError **error);

/* Would a line of attr-v2 give this name back? */
gboolean stoker_attribute_name_is_valid (const char *name);

/* An array of StokerAttribute that owns what they point to, and stays sorted. */
GArray *stoker_attributes_new (void);
/* The index of @name, or where it would go. */
gboolean stoker_attributes_find (const GArray *attributes, const char *name, guint *index);
void stoker_attributes_set (GArray *attributes, const char *name, const StokerItemType *type,
                            const void *data, guint64 count);
GString *stoker_attributes_format (const GArray *attributes);
/* @text ends in a NUL. */
gboolean stoker_attributes_parse (const char *text, GArray *attributes, const char *subject, GError **error);
gboolean stoker_attributes_parse_binary (const char *bytes, gsize size, GArray *attributes,
                                         const char *subject, GError **error);
