/* Files for torch.load: a zip archive of a pickle, protocol 2, and a record for each tensor's storage. */
#include "lib/store/formats/zip.h"

#include <zlib.h>

struct StokerPt {
  StokerSnapshot *snapshot;
  GString *pickle;
  GString *closers; /* the opcode that ends each open container */
  GArray *parts;
};

/* A dtype has a class of storage, or else torch names it and counts its storage in bytes. */
static const struct {
  const char *storage, *name;
} torch_types[] = {
  [STOKER_DTYPE_BOOL] = { "Bool", NULL },
  [STOKER_DTYPE_U8] = { "Byte", NULL },
  [STOKER_DTYPE_I8] = { "Char", NULL },
  [STOKER_DTYPE_U16] = { NULL, "uint16" },
  [STOKER_DTYPE_I16] = { "Short", NULL },
  [STOKER_DTYPE_U32] = { NULL, "uint32" },
  [STOKER_DTYPE_I32] = { "Int", NULL },
  [STOKER_DTYPE_U64] = { NULL, "uint64" },
  [STOKER_DTYPE_I64] = { "Long", NULL },
  [STOKER_DTYPE_F16] = { "Half", NULL },
  [STOKER_DTYPE_BF16] = { "BFloat16", NULL },
  [STOKER_DTYPE_F32] = { "Float", NULL },
  [STOKER_DTYPE_F64] = { "Double", NULL },
  [STOKER_DTYPE_C64] = { "ComplexFloat", NULL },
  [STOKER_DTYPE_C128] = { "ComplexDouble", NULL },
  [STOKER_DTYPE_F8_E4M3] = { NULL, "float8_e4m3fn" },
  [STOKER_DTYPE_F8_E5M2] = { NULL, "float8_e5m2" },
  [STOKER_DTYPE_F8_E4M3FNUZ] = { NULL, "float8_e4m3fnuz" },
  [STOKER_DTYPE_F8_E5M2FNUZ] = { NULL, "float8_e5m2fnuz" },
  [STOKER_DTYPE_F8_E8M0] = { NULL, "float8_e8m0fnu" },
  [STOKER_DTYPE_F6_E2M3] = { "Byte", NULL },
  [STOKER_DTYPE_F6_E3M2] = { "Byte", NULL },
  [STOKER_DTYPE_F4] = { NULL, "float4_e2m1fn_x2" },
};

StokerPt *
stoker_pt_new (StokerSnapshot *snapshot)
{
  StokerPt pt = { snapshot, g_string_new ("\x80\x02"), g_string_new (NULL),
                  g_array_new (FALSE, FALSE, sizeof (StokerPart)) };
  return g_memdup2 (&pt, sizeof pt);
}

static void
begin (StokerPt *pt, const char *opener, char closer)
{
  g_string_append (pt->pickle, opener);
  g_string_append_c (pt->closers, closer);
}

void
stoker_pt_begin_dict (StokerPt *pt)
{
  begin (pt, "}(", 'u');
}

void
stoker_pt_begin_tuple (StokerPt *pt)
{
  begin (pt, "(", 't');
}

void
stoker_pt_end (StokerPt *pt)
{
  g_assert (pt->closers->len > 0);
  g_string_append_c (pt->pickle, pt->closers->str[pt->closers->len - 1]);
  g_string_truncate (pt->closers, pt->closers->len - 1);
}

static void
put (StokerPt *pt, const char *opcode, guint64 value, int width)
{
  g_string_append_len (g_string_append (pt->pickle, opcode), (char *)&value, width);
}

void
stoker_pt_none (StokerPt *pt)
{
  g_string_append (pt->pickle, "N");
}

void
stoker_pt_bool (StokerPt *pt, gboolean value)
{
  g_string_append (pt->pickle, value ? "\x88" : "\x89");
}

void
stoker_pt_int (StokerPt *pt, gint64 value)
{
  gboolean narrow = value >= G_MININT32 && value <= G_MAXINT32;
  put (pt, narrow ? "J" : "\x8a\x08", value, narrow ? 4 : 8);
}

void
stoker_pt_string (StokerPt *pt, const char *value)
{
  put (pt, "X", strlen (value), 4);
  g_string_append (pt->pickle, value);
}

static void
put_sizes (StokerPt *pt, const guint64 *sizes, guint count)
{
  stoker_pt_begin_tuple (pt);
  for (guint i = 0; i < count; i++)
    stoker_pt_int (pt, (gint64)sizes[i]);
  stoker_pt_end (pt);
}

static void
put_storage (StokerPt *pt, const StokerPart *part)
{
  const char *class = torch_types[part->tensor->dtype].storage;
  g_autofree char *key = g_strdup_printf ("%u", pt->parts->len);
  stoker_pt_begin_tuple (pt);
  stoker_pt_string (pt, "storage");
  g_string_append_printf (pt->pickle, "ctorch%s\n%sStorage\n", class ? "" : ".storage",
                          class ? class : "Untyped");
  stoker_pt_string (pt, key);
  stoker_pt_string (pt, "cpu");
  stoker_pt_int (pt,
                 (gint64)(stoker_part_bytes (part) / (class ? stoker_dtype_width (part->tensor->dtype) : 1)));
  stoker_pt_end (pt);
  g_string_append_c (pt->pickle, 'Q');
  g_array_append_vals (pt->parts, part, 1);
}

void
stoker_pt_tensor (StokerPt *pt, const StokerTensor *tensor, guint64 first_row, guint64 row_count)
{
  g_assert (first_row + row_count <= stoker_tensor_rows (tensor));
  StokerPart part = { tensor, first_row, row_count };
  guint64 shape[STOKER_MAX_DIMS], strides[STOKER_MAX_DIMS], stride = 1;
  guint ndim = stoker_part_tensor (&part, TRUE, shape).ndim;
  for (guint i = ndim; i-- > 0; stride *= MAX (shape[i], 1))
    strides[i] = stride;

  const char *name = torch_types[tensor->dtype].name;
  g_string_append_printf (pt->pickle, "ctorch._utils\n_rebuild_tensor_v%d\n", name ? 3 : 2);
  stoker_pt_begin_tuple (pt);
  put_storage (pt, &part);
  stoker_pt_int (pt, 0);
  put_sizes (pt, shape, ndim);
  put_sizes (pt, strides, ndim);
  stoker_pt_bool (pt, FALSE);
  g_string_append (pt->pickle, "ccollections\nOrderedDict\n)R");
  if (name)
    g_string_append_printf (pt->pickle, "ctorch\n%s\n", name);
  stoker_pt_end (pt);
  g_string_append_c (pt->pickle, 'R');
}

static void
add_record (StokerZipLayout *zip, const char *name, const char *bytes, gsize size)
{
  stoker_zip_begin_member (zip, name, size, crc32_z (0, (const Bytef *)bytes, size));
  stoker_view_add_bytes (zip->view, bytes, size);
}

StokerView *
stoker_pt_finish (StokerPt *pt)
{
  g_assert (pt->closers->len == 0);
  g_autoptr (GString) directory = g_string_new (NULL);
  StokerZipLayout zip = { stoker_view_new (pt->snapshot), directory, 0 };
  g_string_append_c (pt->pickle, '.');
  add_record (&zip, "archive/data.pkl", pt->pickle->str, pt->pickle->len);
  add_record (&zip, "archive/byteorder", "little", 6);
  add_record (&zip, "archive/version", "3\n", 2);
  for (guint i = 0; i < pt->parts->len; i++) {
    const StokerPart *part = &g_array_index (pt->parts, StokerPart, i);
    g_autofree char *name = g_strdup_printf ("archive/data/%u", i);
    /* The CRC would take reading the tensor, and torch does not check it. */
    stoker_zip_begin_member (&zip, name, stoker_part_bytes (part), 0);
    stoker_view_add_part (zip.view, part);
  }
  stoker_zip_end (&zip);

  g_string_free (pt->pickle, TRUE);
  g_string_free (pt->closers, TRUE);
  g_array_unref (pt->parts);
  g_free (pt);
  return zip.view;
}

StokerView *
stoker_pt_view (StokerSnapshot *snapshot, StokerShard shard)
{
  gsize count = 0;
  const StokerTensor *tensors = stoker_snapshot_tensors (snapshot, &count);
  StokerPt *pt = stoker_pt_new (snapshot);
  stoker_pt_begin_dict (pt);
  for (gsize i = 0; i < count; i++) {
    StokerPart part = stoker_part_of_shard (&tensors[i], shard);
    stoker_pt_string (pt, tensors[i].name);
    stoker_pt_tensor (pt, &tensors[i], part.first_row, part.row_count);
  }
  stoker_pt_end (pt);
  return stoker_pt_finish (pt);
}
