#include "cache/chunks/segment-record.h"

#define HEAD_SIZE offsetof (StokerStoredExtent, units)

char *
stoker_segment_record_key (guint32 segment)
{
  return g_strdup_printf ("%u", segment);
}

void
stoker_segment_record_append (GByteArray *record, const StokerStoredExtent *extent)
{
  g_byte_array_append (record, (const guint8 *)extent, HEAD_SIZE + extent->count * sizeof (StokerUnit));
}

gboolean
stoker_segment_record_next (GBytes *record, gsize *offset, StokerStoredExtent *extent)
{
  gsize size = 0;
  const guint8 *data = g_bytes_get_data (record, &size);
  if (size - *offset < HEAD_SIZE)
    return FALSE;
  memcpy (extent, data + *offset, HEAD_SIZE);
  gsize units_size = extent->count * sizeof (StokerUnit);
  if (!extent->count || extent->first % STOKER_CHUNK_UNITS + (guint64)extent->count > STOKER_CHUNK_UNITS
      || units_size > size - *offset - HEAD_SIZE || extent->block > G_MAXUINT16)
    return FALSE;
  memcpy (extent->units, data + *offset + HEAD_SIZE, units_size);
  *offset += HEAD_SIZE + units_size;
  return TRUE;
}
