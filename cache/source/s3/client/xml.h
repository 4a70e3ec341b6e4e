/* The documents that S3 and STS send, and the values in them. Nothing here does I/O or trusts its input. */
#pragma once

#include "cache/source/s3/client/client.h"

/* Returns the text of the first element called @name, at any depth, or NULL. */
char *stoker_s3_xml_find (const GString *xml, const char *name);

/* -EAGAIN if the document is cut short, -EPROTO if it is not a page of ListObjectsV2. */
int stoker_s3_parse_page (const GString *xml, StokerS3Page **page);

/* Leaves @etag empty if @text could not be sent back in a header. */
void stoker_s3_parse_etag (const char *text, char etag[STOKER_S3_ETAG_SIZE]);
/* Turns a time of RFC 3339 into whole seconds since 1970. */
gboolean stoker_s3_parse_time (const char *text, gint64 *seconds);
