#include "cache/model/classify.h"

#include "lib/base/base.h"
#include "lib/base/path.h"

#include <fnmatch.h>

#define MANY_SIBLINGS 32      /* numbered files among this many are samples */
#define HOST_OF_SIBLINGS 1000 /* and among this many, any file is */
#define LARGEST_CONFIG (4 * STOKER_MIB)
#define LARGEST_MODEL (512 * STOKER_GIB)

static const StokerClassTraits traits[] = {
  [STOKER_CLASS_UNKNOWN] = { "unknown", 128 * STOKER_KIB, .on_disk = TRUE, .compressible = TRUE },
  [STOKER_CLASS_DATASET] = { "dataset", 256 * STOKER_KIB, .on_disk = TRUE, .compressible = TRUE },
  [STOKER_CLASS_MODEL] = { "model", STOKER_MIB, .on_disk = TRUE, .favoured = TRUE },
  [STOKER_CLASS_TENSOR] = { "tensor", 256 * STOKER_KIB, .on_disk = TRUE, .compressible = TRUE },
  [STOKER_CLASS_CONFIG] = { "config", STOKER_MIB, .on_disk = TRUE, .favoured = TRUE, .compressible = TRUE },
  [STOKER_CLASS_LOG] = { .name = "log" },
  [STOKER_CLASS_ENVIRONMENT] = { "environment", STOKER_MIB, .on_disk = TRUE, .favoured = TRUE },
};

const StokerClassTraits *
stoker_class_traits (StokerClass klass)
{
  return &traits[klass];
}

gboolean
stoker_class_parse (const char *name, StokerClass *klass)
{
  for (StokerClass each = 0; each < STOKER_CLASS_COUNT; each++) {
    if (!g_ascii_strcasecmp (name, traits[each].name)) {
      *klass = each;
      return TRUE;
    }
  }
  return FALSE;
}

/* Word lists have a space on both sides of each word. */
static const char DATA_EXTENSIONS[] = " jpg jpeg png webp bmp gif tif tiff ppm pgm jp2 jxl avif heic exr dcm "
                                      "nii mha wav flac mp3 ogg opus m4a aac "
                                      "sph mp4 avi mkv mov webm tar tgz zip 7z tfrecord tfrecords tfrec "
                                      "array_record riegeli rec idx parquet orc "
                                      "arrow feather avro mds beton lance mdb lmdb ark nc grib grib2 ply pcd "
                                      "obj off las laz fasta fastq pdb cif warc wet mat ";
static const char MODEL_EXTENSIONS[] = " safetensors gguf ggml ckpt distcp onnx onnx_data pb tflite keras "
                                       "msgpack engine nemo pdparams mlmodel ot ";
static const char CONFIG_EXTENSIONS[] = " yaml yml toml ini cfg conf py pyc sh md rst jinja pbtxt gin lock "
                                        "metadata model vocab ipynb gitattributes ";
static const char LOG_EXTENSIONS[] = " log out err wandb ";
static const char COMPRESSION_EXTENSIONS[] = " gz zst zstd bz2 xz lz4 ";
static const char TEXT_EXTENSIONS[] = " json txt xml cls ";
static const char TABLE_EXTENSIONS[] = " csv tsv jsonl ndjson ";
static const char TORCH_EXTENSIONS[] = " pt pth ";
static const char ARRAY_EXTENSIONS[] = " npy npz ";
static const char HDF_EXTENSIONS[] = " h5 hdf5 hdf ";
static const char RAW_EXTENSIONS[] = " bin dat raw pkl pickle ";

static const char DATA_WORDS[] =
    " train training val valid validation test testing dev eval data dataset datasets images imgs "
    "samples shard shards annotations labels clips audio frames corpus tokens document ";
static const char MODEL_WORDS[] =
    " checkpoint checkpoints ckpt ckpts weights model models adapter optimizer optim consolidated "
    "global ggml pretrained ";
static const char STEP_WORDS[] = " epoch step iter ";
static const char LOG_WORDS[] = " log logs tensorboard tb wandb stdout stderr metrics history progress ";
static const char CONFIG_WORDS[] =
    " config configs args hparams params settings tokenizer vocab merges index info meta metadata "
    "state readme license requirements classes features latest makefile ";
static const char TENSOR_WORDS[] =
    " emb embed embedding embeddings feat feats features tensor tensors logits activations map graph ";

static gboolean
is_one_of (const char *list, const char *word, gsize length)
{
  char padded[24] = " ";
  if (length == 0 || length > sizeof padded - 3)
    return FALSE;
  for (gsize i = 0; i < length; i++)
    padded[i + 1] = g_ascii_tolower (word[i]);
  padded[length + 1] = ' ';
  return !memchr (word, ' ', length) && strstr (list, padded) != NULL;
}

typedef struct {
  const char *text;
  gsize length;
} Span;

/* Words are runs of letters: "train2017" and "train-clean" have the word "train", "catalog" has no "log". */
static gboolean
has_word (Span span, const char *list)
{
  for (gsize at = 0; at < span.length; at++) {
    gsize start = at;
    while (at < span.length && g_ascii_isalpha (span.text[at]))
      at++;
    if (is_one_of (list, span.text + start, at - start))
      return TRUE;
  }
  return FALSE;
}

/* What the nearest directory that says anything says. */
static StokerClass
class_of_place (const char *path, const char *name)
{
  for (const char *end = name - 1; end > path;) {
    const char *start = end;
    while (start > path && start[-1] != '/')
      start--;
    Span dir = { start, end - start };
    if (g_str_has_prefix (start, "models--") || g_str_has_prefix (start, "datasets--"))
      return *start == 'm' ? STOKER_CLASS_MODEL : STOKER_CLASS_DATASET;
    if (has_word (dir, LOG_WORDS))
      return STOKER_CLASS_LOG;
    if (has_word (dir, MODEL_WORDS))
      return STOKER_CLASS_MODEL;
    if (has_word (dir, DATA_WORDS))
      return STOKER_CLASS_DATASET;
    end = start - (start > path);
  }
  return STOKER_CLASS_UNKNOWN;
}

typedef struct {
  const StokerFileFacts *file;
  const char *name;
  Span stem;
  Span extension;
  gboolean compressed;
} Name;

static gboolean
has_extension (const Name *name, const char *list)
{
  return is_one_of (list, name->extension.text, name->extension.length);
}

static void
split_extension (Name *name)
{
  const char *dot = memrchr (name->name, '.', name->stem.length);
  name->extension = (Span){ dot ? dot + 1 : "", dot ? name->name + name->stem.length - dot - 1 : 0 };
  name->stem.length = dot ? (gsize)(dot - name->name) : name->stem.length;
}

static Name
parse_name (const StokerFileFacts *file)
{
  Name name = { .file = file, .name = stoker_path_name (file->path) };
  name.stem = (Span){ name.name, strlen (name.name) };
  split_extension (&name);
  name.compressed = has_extension (&name, COMPRESSION_EXTENSIONS);
  if (name.compressed)
    split_extension (&name);

  /* "x.tfrecord-00001-of-01024" has the extension "tfrecord". */
  const char *dash = memchr (name.extension.text, '-', name.extension.length);
  if (dash)
    name.extension.length = dash - name.extension.text;
  return name;
}

static gboolean
is_sample (const Name *name, StokerClass place)
{
  guint digits = 0;
  for (gsize i = 0; i < name->stem.length; i++)
    digits += g_ascii_isdigit (name->stem.text[i]);
  if (place == STOKER_CLASS_MODEL || place == STOKER_CLASS_LOG || has_word (name->stem, MODEL_WORDS))
    return FALSE;
  return name->file->siblings >= HOST_OF_SIBLINGS || (digits >= 1 && name->file->siblings >= MANY_SIBLINGS)
         || (digits >= 3 && place == STOKER_CLASS_DATASET);
}

static gboolean
head_has (const StokerFileFacts *file, gsize offset, const char *magic)
{
  return file->head && file->head_size >= offset + strlen (magic)
         && !memcmp (file->head + offset, magic, strlen (magic));
}

static StokerClass
class_of_head (const StokerFileFacts *file)
{
  static const char *const data_magics[] = { "\xff\xd8\xff", "\x89PNG", "RIFF",   "fLaC",
                                             "OggS",         "PAR1",    "ARROW1", "\x89HDF" };
  if (!file->head)
    return STOKER_CLASS_UNKNOWN;
  gboolean safetensors = head_has (file, 8, "{\"") && !memcmp (file->head + 4, "\0\0\0", 4);
  gboolean torch_zip =
      head_has (file, 0, "PK\3\4") && memmem (file->head, MIN (file->head_size, 320), "data.pkl", 8);
  if (safetensors || torch_zip || head_has (file, 0, "GGUF"))
    return STOKER_CLASS_MODEL;
  if (head_has (file, 0, "\x93NUMPY"))
    return STOKER_CLASS_TENSOR;
  for (gsize i = 0; i < G_N_ELEMENTS (data_magics); i++)
    if (head_has (file, 0, data_magics[i]))
      return STOKER_CLASS_DATASET;
  return head_has (file, 257, "ustar") ? STOKER_CLASS_DATASET : STOKER_CLASS_UNKNOWN;
}

/* A hub cache names small files by a 40-digit hash, and large ones by a 64-digit hash. */
static gboolean
is_hub_blob (const Name *name)
{
  gsize length = strlen (name->name);
  return (length == 40 || length == 64) && strspn (name->name, "0123456789abcdef") == length
         && name->name - name->file->path >= 6 && g_str_has_prefix (name->name - 6, "blobs/");
}

static StokerClass
class_of_hub_blob (const Name *name, StokerClass place)
{
  StokerClass by_head = class_of_head (name->file);
  if (by_head != STOKER_CLASS_UNKNOWN)
    return by_head;
  if (name->stem.length == 40)
    return STOKER_CLASS_CONFIG;
  return place == STOKER_CLASS_DATASET ? STOKER_CLASS_DATASET : STOKER_CLASS_MODEL;
}

static StokerClass
class_of_text (const Name *name, StokerClass place)
{
  gboolean table = has_extension (name, TABLE_EXTENSIONS);
  gboolean sample = is_sample (name, place);
  if (!sample && has_word (name->stem, LOG_WORDS))
    return STOKER_CLASS_LOG;
  if (!table && has_word (name->stem, CONFIG_WORDS)
      && !(sample && g_ascii_isdigit (name->stem.text[name->stem.length - 1])))
    return STOKER_CLASS_CONFIG;
  if (place == STOKER_CLASS_LOG)
    return STOKER_CLASS_LOG;
  return table || sample || name->compressed || name->file->size > LARGEST_CONFIG ? STOKER_CLASS_DATASET
                                                                                  : STOKER_CLASS_CONFIG;
}

/* .pt, .h5, .bin and their like hold weights as often as data. */
static StokerClass
class_of_container (const Name *name, StokerClass place, StokerClass otherwise)
{
  if (otherwise == STOKER_CLASS_MODEL && has_word (name->stem, STEP_WORDS)
      && name->file->siblings < HOST_OF_SIBLINGS)
    return STOKER_CLASS_MODEL;
  if (name->file->size > LARGEST_MODEL || is_sample (name, place))
    return STOKER_CLASS_DATASET;
  if (has_word (name->stem, MODEL_WORDS))
    return STOKER_CLASS_MODEL;
  if (name->file->size <= LARGEST_CONFIG && has_word (name->stem, " args config params "))
    return STOKER_CLASS_CONFIG;
  if (has_word (name->stem, TENSOR_WORDS))
    return STOKER_CLASS_TENSOR;
  if (has_word (name->stem, DATA_WORDS))
    return STOKER_CLASS_DATASET;
  if (place == STOKER_CLASS_MODEL || place == STOKER_CLASS_DATASET)
    return place;
  return otherwise != STOKER_CLASS_UNKNOWN ? otherwise : class_of_head (name->file);
}

static StokerClass
class_of_unfamiliar (const Name *name, StokerClass place)
{
  const StokerFileFacts *file = name->file;
  gboolean sharded = strstr (name->name, "-of-") != NULL;
  if (is_hub_blob (name))
    return class_of_hub_blob (name, place);
  if (file->in_bigfile_block)
    return strspn (name->name, "0123456789ABCDEF") == 6 && !name->name[6] ? STOKER_CLASS_TENSOR
                                                                          : STOKER_CLASS_CONFIG;
  if (strstr (file->path, "--") && strstr (file->path, "/refs/")) /* a hub cache's branches */
    return STOKER_CLASS_CONFIG;
  /* The two parts of a TensorFlow checkpoint. */
  if ((strstr (name->name, ".data-") && sharded)
      || (has_extension (name, " index ") && has_word (name->stem, MODEL_WORDS)))
    return STOKER_CLASS_MODEL;
  if (strstr (name->name, ".log."))
    return STOKER_CLASS_LOG;
  if (sharded || name->compressed || is_sample (name, place))
    return STOKER_CLASS_DATASET;

  StokerClass by_head = class_of_head (file);
  if (by_head != STOKER_CLASS_UNKNOWN)
    return by_head;
  if (place == STOKER_CLASS_LOG || has_word (name->stem, LOG_WORDS))
    return STOKER_CLASS_LOG;
  if (file->size <= LARGEST_CONFIG
      && (has_word (name->stem, CONFIG_WORDS) || g_str_equal (name->name, "checkpoint")))
    return STOKER_CLASS_CONFIG;
  return STOKER_CLASS_UNKNOWN;
}

/* Some formats of weights also serve to store one sample a file. */
static StokerClass
class_of_weights (const Name *name, StokerClass place)
{
  gboolean among_samples = place == STOKER_CLASS_DATASET || name->file->siblings >= HOST_OF_SIBLINGS;
  return among_samples && has_extension (name, " safetensors pb msgpack ") && is_sample (name, place)
             ? STOKER_CLASS_DATASET
             : STOKER_CLASS_MODEL;
}

static StokerClass
class_of_name (const Name *name)
{
  if (strstr (name->name, ".tfevents.")) /* it ends in a host's name, which may look like any extension */
    return STOKER_CLASS_LOG;
  if (has_extension (name, DATA_EXTENSIONS)) /* early, as it is the case of millions */
    return has_extension (name, " tar ") && strstr (name->name, ".pth.") ? STOKER_CLASS_MODEL
                                                                         : STOKER_CLASS_DATASET;
  if (has_extension (name, LOG_EXTENSIONS))
    return STOKER_CLASS_LOG;
  if (has_extension (name, CONFIG_EXTENSIONS))
    return STOKER_CLASS_CONFIG;

  StokerClass place = class_of_place (name->file->path, name->name);
  if (has_extension (name, MODEL_EXTENSIONS))
    return class_of_weights (name, place);
  if (has_extension (name, TEXT_EXTENSIONS) || has_extension (name, TABLE_EXTENSIONS))
    return class_of_text (name, place);
  if (has_extension (name, ARRAY_EXTENSIONS)) /* an array is never a log, even in log_mel/ */
    return is_sample (name, place == STOKER_CLASS_LOG ? STOKER_CLASS_UNKNOWN : place) ? STOKER_CLASS_DATASET
                                                                                      : STOKER_CLASS_TENSOR;
  if (has_extension (name, TORCH_EXTENSIONS))
    return class_of_container (name, place, STOKER_CLASS_MODEL);
  if (has_extension (name, HDF_EXTENSIONS))
    return class_of_container (name, place, STOKER_CLASS_DATASET);
  if (has_extension (name, RAW_EXTENSIONS))
    return class_of_container (name, place, STOKER_CLASS_UNKNOWN);
  return class_of_unfamiliar (name, place);
}

StokerClass
stoker_classify (const GArray *rules, const StokerFileFacts *file)
{
  Name name = parse_name (file);
  for (guint i = 0; rules && i < rules->len; i++) {
    const StokerClassRule *rule = &g_array_index (rules, StokerClassRule, i);
    const char *subject = strchr (rule->glob, '/') ? file->path : name.name;
    if (fnmatch (rule->glob + (*rule->glob == '/'), subject, 0) == 0)
      return rule->klass;
  }
  StokerClass klass = class_of_name (&name);
  return file->in_environment && klass != STOKER_CLASS_MODEL ? STOKER_CLASS_ENVIRONMENT : klass;
}

gboolean
stoker_is_columnar (const StokerFileFacts *file)
{
  Name name = parse_name (file);
  return has_extension (&name, " parquet orc lance ") || head_has (file, 0, "PAR1");
}

gboolean
stoker_is_library (const StokerFileFacts *file)
{
  const char *name = stoker_path_name (file->path);
  return g_str_has_suffix (name, ".so") || strstr (name, ".so.") || head_has (file, 0, "\177ELF");
}

char *
stoker_shard_sibling (const char *path, guint step)
{
  const char *name = stoker_path_name (path);
  const char *of = g_strrstr (name, "-of-");
  const char *digits = of;
  while (digits && digits > name && g_ascii_isdigit (digits[-1]))
    digits--;
  if (digits == of || of - digits > 6)
    return NULL;

  guint64 own = g_ascii_strtoull (digits, NULL, 10);
  guint64 total = g_ascii_strtoull (of + strlen ("-of-"), NULL, 10);
  if (step >= total || own > total)
    return NULL;
  guint64 first = strstr (name, ".data-") || own == 0 ? 0 : 1; /* TensorFlow counts from 0 */
  guint sibling = (own - first + step) % total + first;
  return g_strdup_printf ("%.*s%0*u%s", (int)(digits - path), path, (int)(of - digits), sibling, of);
}
