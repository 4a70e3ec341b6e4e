#include "lib/store/cast.h"

#include <math.h>

/* Any number: integers keep all their 64 bits. */
typedef struct {
  char kind; /* 'i', 'u' or 'f' */
  union {
    gint64 i;
    guint64 u;
    double f;
  };
  double imaginary;
} Number;

void
stoker_swap_bytes (void *items, gsize size, guint width)
{
  for (guint8 *item = items; width > 1 && size >= width; item += width, size -= width)
    for (guint8 *low = item, *high = item + width - 1; low < high; low++, high--) {
      guint8 byte = *low;
      *low = *high;
      *high = byte;
    }
}

static gboolean
is_number (const StokerItemType *type)
{
  guint width = type->kind == 'c' ? type->width / 2 : type->width;
  if (!strchr ("biufc", type->kind) || type->width & (type->width - 1) || width > 8)
    return FALSE;
  return type->kind == 'b' ? width == 1 : width >= (type->kind == 'c' ? 4 : type->kind == 'f' ? 2 : 1);
}

gboolean
stoker_cast_possible (const StokerItemType *from, const StokerItemType *to)
{
  return (from->kind == to->kind && from->width == to->width)
         || (is_number (from) && is_number (to) && (from->kind != 'c' || to->kind == 'c'));
}

static double
load_real (const guint8 *bytes, guint width)
{
  union {
    guint16 half;
    float single;
    double twice;
  } value = { .twice = 0 };
  memcpy (&value, bytes, width);
  if (width > 2)
    return width == 4 ? value.single : value.twice;

  int exponent = value.half >> 10 & 31, fraction = value.half & 1023;
  double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                               : ldexp (exponent ? fraction + 1024 : fraction, MAX (exponent, 1) - 25);
  return value.half & 0x8000 ? -size : size;
}

static guint16
round_to_half (double value)
{
  guint16 sign = signbit (value) ? 0x8000 : 0;
  if (isnan (value) || fabs (value) >= 65520)
    return sign | (isnan (value) ? 0x7e00 : 0x7c00);
  int exponent = value == 0 ? -14 : MAX (ilogb (value), -14);
  return sign | (((exponent + 14) << 10) + (int)rint (ldexp (fabs (value), 10 - exponent)));
}

static void
store_real (guint8 *bytes, guint width, double value)
{
  if (width == 2)
    memcpy (bytes, &(guint16){ round_to_half (value) }, width);
  else
    memcpy (bytes, width == 4 ? (void *)&(float){ (float)value } : &value, width);
}

static Number
load (const StokerItemType *type, const guint8 *bytes)
{
  guint width = type->width, spare_bits = 64 - 8 * width;
  if (type->kind == 'f')
    return (Number){ 'f', .f = load_real (bytes, width) };
  if (type->kind == 'c')
    return (Number){ 'f', .f = load_real (bytes, width / 2), load_real (bytes + width / 2, width / 2) };

  Number number = { type->kind == 'i' ? 'i' : 'u', .u = 0 };
  memcpy (&number.u, bytes, width);
  if (type->kind == 'i')
    number.i = (gint64)(number.u << spare_bits) >> spare_bits;
  else if (type->kind == 'b')
    number.u = number.u != 0;
  return number;
}

static guint64
nearest_integer (double value, const StokerItemType *type)
{
  guint bits = 8 * type->width - (type->kind == 'i');
  guint64 most = G_MAXUINT64 >> (64 - bits);
  if (isnan (value) || (type->kind == 'u' && value <= 0))
    return 0;
  if (fabs (value) >= ldexp (1, (int)bits))
    return value > 0 ? most : ~most;
  return value > 0 ? (guint64)value : (guint64)(gint64)value;
}

static void
store (const StokerItemType *type, guint8 *bytes, Number number)
{
  double real = number.kind == 'f' ? number.f : number.kind == 'i' ? (double)number.i : (double)number.u;
  if (type->kind == 'f') {
    store_real (bytes, type->width, real);
  } else if (type->kind == 'c') {
    store_real (bytes, type->width / 2, real);
    store_real (bytes + type->width / 2, type->width / 2, number.imaginary);
  } else if (type->kind == 'b') {
    *bytes = real != 0;
  } else {
    memcpy (bytes, &(guint64){ number.kind == 'f' ? nearest_integer (real, type) : number.u }, type->width);
  }
}

void
stoker_cast (const StokerItemType *from, const void *source, const StokerItemType *to, void *target,
             gsize count)
{
  /* Upstream reverses foreign items whole, complex numbers and strings too. */
  if (from->kind == to->kind && from->width == to->width) {
    memcpy (target, source, count * to->width);
    if (from->big_endian != to->big_endian)
      stoker_swap_bytes (target, count * to->width, to->width);
    return;
  }
  for (gsize i = 0; i < count; i++) {
    guint8 item[16];
    memcpy (item, (const guint8 *)source + i * from->width, from->width);
    if (from->big_endian)
      stoker_swap_bytes (item, from->width, from->width);
    store (to, (guint8 *)target + i * to->width, load (from, item));
  }
  if (to->big_endian)
    stoker_swap_bytes (target, count * to->width, to->width);
}
