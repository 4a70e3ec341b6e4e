/* Stored items as lanes. */
#include "lib/scan/lanes.h"

#include <math.h>

static inline float
float_of_bits (guint32 bits)
{
  float value = 0;
  memcpy (&value, &bits, sizeof value);
  return value;
}

/* A sign, @exponent_bits and @mantissa_bits, of which no pattern is taken for infinity or NaN. */
static inline float
finite_float (guint32 bits, int exponent_bits, int mantissa_bits, int bias)
{
  guint32 magnitude = bits & ((1U << (exponent_bits + mantissa_bits)) - 1);
  float subnormal = (float)(gint32)magnitude * float_of_bits ((128 - bias - mantissa_bits) << 23);
  float normal = float_of_bits ((magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23));
  float value = magnitude >> mantissa_bits ? normal : subnormal;
  return bits == magnitude ? value : -value;
}

static inline float
half_float (guint32 bits)
{
  if ((bits & 0x7c00) == 0x7c00)
    return float_of_bits ((bits & 0x8000) << 16 | 0x7f800000 | (bits & 0x3ff) << 13);
  return finite_float (bits, 5, 10, 15);
}

/* With @as_is, a full block of packed items is not copied. */
#define LOADER(name, Item, member, value, as_is)                                                             \
  STOKER_VECTORISED static const void *name (StokerLanes *restrict out, const guint8 *restrict in,           \
                                             gsize stride, guint count)                                      \
  {                                                                                                          \
    Item x;                                                                                                  \
    if (stride != sizeof x || count != STOKER_LANES) {                                                       \
      for (guint i = 0; i < count; i++) {                                                                    \
        memcpy (&x, in + i * stride, sizeof x);                                                              \
        out->member[i] = value;                                                                              \
      }                                                                                                      \
    } else if (as_is) {                                                                                      \
      return in;                                                                                             \
    } else {                                                                                                 \
      for (guint i = 0; i < STOKER_LANES; i++) {                                                             \
        x = ((const Item *)in)[i];                                                                           \
        out->member[i] = value;                                                                              \
      }                                                                                                      \
    }                                                                                                        \
    return out;                                                                                              \
  }

// clang-format off
LOADER (load_bool, guint8, truths, x != 0, FALSE)
LOADER (load_i8, gint8, ints, (gint64)x, FALSE)
LOADER (load_i16, gint16, ints, x, FALSE)
LOADER (load_i32, gint32, ints, x, FALSE)
LOADER (load_u8, guint8, ints, x, FALSE)
LOADER (load_u16, guint16, ints, x, FALSE)
LOADER (load_u32, guint32, ints, x, FALSE)
LOADER (load_64, gint64, ints, x, TRUE)
LOADER (load_f32, float, floats, x, TRUE)
LOADER (load_f64, double, doubles, x, TRUE)
LOADER (load_f16, guint16, floats, half_float (x), FALSE)
LOADER (load_bf16, guint16, floats, float_of_bits ((guint32)x << 16), FALSE)
LOADER (load_e5m2, guint8, floats, half_float ((guint32)x << 8), FALSE)
LOADER (load_e4m3, guint8, floats, (x & 0x7f) == 0x7f ? NAN : finite_float (x, 4, 3, 7), FALSE)
LOADER (load_e5m2_fnuz, guint8, floats, x == 0x80 ? NAN : finite_float (x, 5, 2, 16), FALSE)
LOADER (load_e4m3_fnuz, guint8, floats, x == 0x80 ? NAN : finite_float (x, 4, 3, 8), FALSE)
LOADER (load_e8m0, guint8, floats, x == 0xff ? NAN : float_of_bits (x ? (guint32)x << 23 : 1U << 22), FALSE)

static const StokerLoader loaders[] = {
  { "BOOL", 1, STOKER_LANE_TRUTH, load_bool, 0, 0 },
  { "I8", 1, STOKER_LANE_INT, load_i8, 0, 0 },
  { "I16", 2, STOKER_LANE_INT, load_i16, 0, 0 },
  { "I32", 4, STOKER_LANE_INT, load_i32, 0, 0 },
  { "I64", 8, STOKER_LANE_INT, load_64, 0, 0 },
  { "U8", 1, STOKER_LANE_INT, load_u8, 0, 0 },
  { "U16", 2, STOKER_LANE_INT, load_u16, 0, 0 },
  { "U32", 4, STOKER_LANE_INT, load_u32, 0, 0 },
  { "U64", 8, STOKER_LANE_UINT, load_64, 0, 0 },
  { "F32", 4, STOKER_LANE_FLOAT, load_f32, 0, 0 },
  { "F64", 8, STOKER_LANE_DOUBLE, load_f64, 0, 0 },
  { "F16", 2, STOKER_LANE_FLOAT, load_f16, 10, -14 },
  { "BF16", 2, STOKER_LANE_FLOAT, load_bf16, 7, -126 },
  { "F8_E5M2", 1, STOKER_LANE_FLOAT, load_e5m2, 2, -14 },
  { "F8_E4M3", 1, STOKER_LANE_FLOAT, load_e4m3, 3, -6 },
  { "F8_E5M2FNUZ", 1, STOKER_LANE_FLOAT, load_e5m2_fnuz, 2, -15 },
  { "F8_E4M3FNUZ", 1, STOKER_LANE_FLOAT, load_e4m3_fnuz, 3, -7 },
  { "F8_E8M0", 1, STOKER_LANE_FLOAT, load_e8m0, 0, 0 },
};
// clang-format on

const StokerLoader *
stoker_loader_find (const char *dtype)
{
  for (gsize i = 0; i < G_N_ELEMENTS (loaders); i++)
    if (g_str_equal (loaders[i].dtype, dtype))
      return &loaders[i];
  return NULL;
}
