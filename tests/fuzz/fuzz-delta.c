/* A frame of a delta, past its checksum. The input is the size of a row in two bytes, a row of the table of
 * frames, and the stored bytes. */
#include "lib/store/delta.h"
#include "tests/fuzz/fuzz.h"

int
LLVMFuzzerTestOneInput (const uint8_t *data, size_t size)
{
  StokerFrame frame;
  if (size < 2 + sizeof frame)
    return 0;
  guint64 shape[] = { (guint64)1 << 30, 1 + data[0] + 512 * data[1] };
  StokerTensor tensor = { "t", shape, 2, STOKER_DTYPE_U8 };
  memcpy (&frame, data + 2, sizeof frame);
  frame.stored_size = size - 2 - sizeof frame;

  StokerDelta delta = { .size = frame.stored_size, .frame_count = 1 };
  g_autofree guint64 *offsets = stoker_frames_locate (&frame, &delta, &tensor);
  g_autofree StokerCells *cells =
      offsets ? stoker_frame_decode (&frame, data + 2 + sizeof frame, shape[1]) : NULL;
  guint64 reached = frame.begin;
  for (gsize i = 0; cells && i < cells->count; i++) {
    g_assert_cmpuint (cells->offsets[i], >=, reached);
    reached = cells->offsets[i] + cells->cell_size;
    g_assert_cmpuint (reached, <=, frame.end);
  }
  return 0;
}
