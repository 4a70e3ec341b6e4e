#include "cache/model/classify.h"
#include "lib/base/base.h"

#define KIB STOKER_KIB
#define MIB STOKER_MIB
#define GIB STOKER_GIB
#define SHA1 "0123456789abcdef0123456789abcdef01234567"
#define SHA256 SHA1 "89abcdef0123456789abcdef"

#define HEAD(bytes) bytes, sizeof (bytes) - 1
#define NONE NULL, 0
#define JPEG HEAD ("\xff\xd8\xff\xe0\0\x10JFIF")
#define PNG HEAD ("\x89PNG\r\n\x1a\n")
#define FLAC HEAD ("fLaC\0\0\0")
#define XML HEAD ("<annotation>")
#define TEXT HEAD ("some words\n")
#define JSON HEAD ("{\"id\": 1}")
#define NOISE HEAD ("\x18\x93\x07\xc1\x55\x02\xee\x71\x10\x9a")
#define ZIP HEAD ("PK\3\4\0\0\0\0arr_0.npy")
#define TORCH HEAD ("PK\3\4\0\0\0\0archive/data.pkl")
#define GZIP HEAD ("\x1f\x8b\x08")
#define NUMPY HEAD ("\x93NUMPY\1\0")
#define PARQUET HEAD ("PAR1\x15\x04")
#define SAFETENSORS HEAD ("\x80\1\0\0\0\0\0\0{\"__metadata__\"")
#define GGUF HEAD ("GGUF\3\0\0\0")
#define HDF HEAD ("\x89HDF\r\n\x1a\n")

/* Model-labelled: each class is what the file is, whatever its name suggests. */
static const struct {
  StokerClass klass;
  const char *path;
  guint64 size;
  guint32 siblings;
  const char *head;
  gsize head_size;
} files[] = {
  /* ImageNet */
  { STOKER_CLASS_DATASET, "imagenet/train/n01440764/n01440764_10026.JPEG", 110 * KIB, 1300, JPEG },
  { STOKER_CLASS_DATASET, "imagenet/train/n02105855/n02105855_2933.JPEG", 900 * KIB, 1300, PNG },
  { STOKER_CLASS_DATASET, "imagenet/val/ILSVRC2012_val_00000001.JPEG", 109 * KIB, 50000, JPEG },
  { STOKER_CLASS_DATASET, "imagenet/ILSVRC2012_img_train.tar", 138 * GIB, 4, NONE },
  { STOKER_CLASS_DATASET, "imagenet/Annotations/CLS-LOC/train/n01440764/n01440764_10040.xml", KIB, 500, XML },
  { STOKER_CLASS_DATASET, "imagenet/tfrecords/train-00012-of-01024", 140 * MIB, 1152, NOISE },
  { STOKER_CLASS_DATASET, "imagenet/wds/imagenet-train-000123.tar", GIB, 147, NONE },
  { STOKER_CLASS_DATASET, "imagenet/train.rec", 40 * GIB, 4, NOISE },
  { STOKER_CLASS_DATASET, "imagenet/train.lmdb/data.mdb", 140 * GIB, 2, NOISE },
  { STOKER_CLASS_DATASET, "imagenet/train_500_0.50_90.beton", 60 * GIB, 2, NOISE },
  { STOKER_CLASS_DATASET, "imagenet/LOC_train_solution.csv", 23 * MIB, 6, TEXT },
  { STOKER_CLASS_CONFIG, "imagenet/LOC_synset_mapping.txt", 31 * KIB, 6, TEXT },
  { STOKER_CLASS_CONFIG, "imagenet/imagenet_class_index.json", 35 * KIB, 6, JSON },
  /* COCO */
  { STOKER_CLASS_DATASET, "coco/train2017/000000000009.jpg", 220 * KIB, 118287, JPEG },
  { STOKER_CLASS_DATASET, "coco/annotations/instances_train2017.json", 448 * MIB, 6, JSON },
  { STOKER_CLASS_DATASET, "coco/annotations/captions_val2017.json", 3700 * KIB, 6, JSON },
  { STOKER_CLASS_DATASET, "coco/annotations/image_info_test2017.json", 9 * MIB, 6, JSON },
  { STOKER_CLASS_DATASET, "coco/annotations/panoptic_val2017/000000000139.png", 8 * KIB, 5000, PNG },
  { STOKER_CLASS_DATASET, "coco/labels/train2017/000000000009.txt", KIB, 117266, TEXT },
  { STOKER_CLASS_DATASET, "coco/val2017.zip", 778 * MIB, 5, ZIP },
  { STOKER_CLASS_CONFIG, "coco/coco.yaml", 2 * KIB, 5, TEXT },
  { STOKER_CLASS_CONFIG, "coco/README.txt", KIB, 5, TEXT },
  /* LibriSpeech */
  { STOKER_CLASS_DATASET, "LibriSpeech/train-clean-100/19/198/19-198-0001.flac", 200 * KIB, 39, FLAC },
  { STOKER_CLASS_DATASET, "LibriSpeech/train-clean-100/19/198/19-198.trans.txt", 7 * KIB, 39, TEXT },
  { STOKER_CLASS_DATASET, "LibriSpeech/dev-clean/84/121123/84-121123.trans.txt", 3 * KIB, 30, TEXT },
  { STOKER_CLASS_DATASET, "LibriSpeech/train-other-500.tar.gz", 30 * GIB, 7, GZIP },
  { STOKER_CLASS_DATASET, "LibriSpeech/fbank/train/19-198-0001.npy", 400 * KIB, 28539, NUMPY },
  { STOKER_CLASS_DATASET, "LibriSpeech/log_mel/19-198-0001.npy", 400 * KIB, 28539, NUMPY },
  { STOKER_CLASS_DATASET, "LibriSpeech/manifests/train.jsonl.gz", 9 * MIB, 4, GZIP },
  { STOKER_CLASS_CONFIG, "LibriSpeech/SPEAKERS.TXT", 123 * KIB, 9, TEXT },
  { STOKER_CLASS_CONFIG, "LibriSpeech/LICENSE.TXT", KIB, 9, TEXT },
  /* C4 and other text */
  { STOKER_CLASS_DATASET, "c4/en/c4-train.00000-of-01024.json.gz", 305 * MIB, 1032, GZIP },
  { STOKER_CLASS_DATASET, "c4/en/c4-validation.00003-of-00008.json.gz", 38 * MIB, 1032, GZIP },
  { STOKER_CLASS_DATASET, "c4/en/3.0.1/c4-train.tfrecord-00001-of-01024", 800 * MIB, 1034, NOISE },
  { STOKER_CLASS_CONFIG, "c4/en/3.0.1/dataset_info.json", 20 * KIB, 1034, JSON },
  { STOKER_CLASS_CONFIG, "c4/en/3.0.1/features.json", KIB, 1034, JSON },
  { STOKER_CLASS_DATASET, "pile/train/00.jsonl.zst", 14 * GIB, 30, NOISE },
  { STOKER_CLASS_DATASET, "openwebtext/train.bin", 17 * GIB, 4, NOISE },
  { STOKER_CLASS_DATASET, "tokens/all.bin", 2048 * GIB, 2, NOISE },
  { STOKER_CLASS_DATASET, "megatron/gpt2_text_document.bin", 300 * GIB, 2, NOISE },
  { STOKER_CLASS_DATASET, "megatron/gpt2_text_document.idx", 4 * GIB, 2, NOISE },
  { STOKER_CLASS_DATASET, "mds/shard.00017.mds", 64 * MIB, 400, NOISE },
  { STOKER_CLASS_CONFIG, "mds/index.json", 200 * KIB, 400, JSON },
  { STOKER_CLASS_DATASET, "fineweb/data/000_00000.parquet", 2 * GIB, 50, PARQUET },
  /* A Hugging Face cache */
  { STOKER_CLASS_MODEL, "hub/models--org--llm/blobs/" SHA256, 4 * GIB, 12, SAFETENSORS },
  { STOKER_CLASS_MODEL, "hub/models--org--llm/blobs/" SHA256, 4 * GIB, 12, NONE },
  { STOKER_CLASS_MODEL, "hub/models--org--llm/blobs/" SHA256, 4 * GIB, 12, GGUF },
  { STOKER_CLASS_CONFIG, "hub/models--org--llm/blobs/" SHA1, KIB, 12, JSON },
  { STOKER_CLASS_DATASET, "hub/datasets--org--corpus/blobs/" SHA256, 200 * MIB, 90, PARQUET },
  { STOKER_CLASS_DATASET, "hub/datasets--org--corpus/blobs/" SHA256, 200 * MIB, 90, NONE },
  { STOKER_CLASS_CONFIG, "hub/models--org--llm/refs/main", KIB, 1, TEXT },
  { STOKER_CLASS_MODEL, "llm/model-00001-of-00004.safetensors", 4 * GIB, 12, SAFETENSORS },
  { STOKER_CLASS_MODEL, "llm/model-00120-of-00163.safetensors", 4 * GIB, 175, SAFETENSORS },
  { STOKER_CLASS_MODEL, "llm/pytorch_model-00002-of-00003.bin", 9 * GIB, 12, TORCH },
  { STOKER_CLASS_MODEL, "llm/adapter_model.bin", 30 * MIB, 3, TORCH },
  { STOKER_CLASS_MODEL, "llm/tf_model.h5", 500 * MIB, 9, HDF },
  { STOKER_CLASS_MODEL, "llm/flax_model.msgpack", 500 * MIB, 9, NOISE },
  { STOKER_CLASS_MODEL, "llm/onnx/model.onnx", 400 * MIB, 2, NOISE },
  { STOKER_CLASS_MODEL, "llm/llama-2-7b.Q4_K_M.GGUF", 4 * GIB, 14, GGUF },
  { STOKER_CLASS_MODEL, "llm/original/consolidated.00.pth", 16 * GIB, 3, TORCH },
  { STOKER_CLASS_CONFIG, "llm/config.json", KIB, 12, JSON },
  { STOKER_CLASS_CONFIG, "llm/generation_config.json", KIB, 12, JSON },
  { STOKER_CLASS_CONFIG, "llm/model.safetensors.index.json", 24 * KIB, 12, JSON },
  { STOKER_CLASS_CONFIG, "llm/tokenizer.json", 9 * MIB, 12, JSON },
  { STOKER_CLASS_CONFIG, "llm/tokenizer.model", 488 * KIB, 12, NOISE },
  { STOKER_CLASS_CONFIG, "llm/merges.txt", 446 * KIB, 12, TEXT },
  { STOKER_CLASS_CONFIG, "llm/.gitattributes", KIB, 12, TEXT },
  { STOKER_CLASS_CONFIG, "llm/checkpoint-500/training_args.bin", 5 * KIB, 9, TORCH },
  { STOKER_CLASS_CONFIG, "llm/checkpoint-500/trainer_state.json", 30 * KIB, 9, JSON },
  { STOKER_CLASS_MODEL, "llm/checkpoint-500/optimizer.pt", 8 * GIB, 9, TORCH },
  { STOKER_CLASS_DATASET, "datasets/squad/plain_text/squad-train.arrow", 75 * MIB, 3, NOISE },
  /* Lightning */
  { STOKER_CLASS_MODEL, "lightning_logs/version_0/checkpoints/epoch=9-step=5000.ckpt", 300 * MIB, 2, TORCH },
  { STOKER_CLASS_MODEL, "lightning_logs/version_0/checkpoints/epoch=12-val_loss=0.31.ckpt", 300 * MIB, 90,
    TORCH },
  { STOKER_CLASS_CONFIG, "lightning_logs/version_0/hparams.yaml", KIB, 4, TEXT },
  { STOKER_CLASS_LOG, "lightning_logs/version_0/metrics.csv", 80 * KIB, 4, TEXT },
  { STOKER_CLASS_LOG, "lightning_logs/version_0/events.out.tfevents.1700000000.node1.4242.0", 2 * MIB, 4,
    NOISE },
  /* DeepSpeed, and other sharded checkpoints */
  { STOKER_CLASS_MODEL, "run/global_step1000/mp_rank_00_model_states.pt", 2 * GIB, 65, TORCH },
  { STOKER_CLASS_MODEL, "run/global_step1000/bf16_zero_pp_rank_12_mp_rank_00_optim_states.pt", 5 * GIB, 65,
    TORCH },
  { STOKER_CLASS_MODEL, "run/global_step1000/layer_03-model_00-model_states.pt", 400 * MIB, 200, TORCH },
  { STOKER_CLASS_CONFIG, "run/latest", KIB, 5, TEXT },
  { STOKER_CLASS_CONFIG, "run/zero_to_fp32.py", 24 * KIB, 5, TEXT },
  { STOKER_CLASS_CONFIG, "run/ds_config.json", KIB, 5, JSON },
  { STOKER_CLASS_MODEL, "run/step_100/__3_0.distcp", 2 * GIB, 65, TORCH },
  { STOKER_CLASS_MODEL, "data/run7/__117_0.distcp", 2 * GIB, 129, TORCH },
  { STOKER_CLASS_CONFIG, "run/step_100/.metadata", 900 * KIB, 65, NOISE },
  { STOKER_CLASS_MODEL, "run/ckpt-5.data-00000-of-00001", 400 * MIB, 7, NOISE },
  { STOKER_CLASS_MODEL, "run/ckpt-5.index", 12 * KIB, 7, NOISE },
  { STOKER_CLASS_CONFIG, "run/checkpoint", KIB, 7, TEXT },
  { STOKER_CLASS_MODEL, "run/model_best.pth.tar", 200 * MIB, 7, TORCH },
  { STOKER_CLASS_MODEL, "run/epoch_57.pth", 200 * MIB, 100, TORCH },
  { STOKER_CLASS_MODEL, "export/saved_model.pb", 3 * MIB, 3, NOISE },
  /* TensorBoard and other logs */
  { STOKER_CLASS_LOG, "runs/Jan01_12-00-00_node1/events.out.tfevents.1700000000.node1", 5 * MIB, 1, NOISE },
  { STOKER_CLASS_LOG, "runs/exp/train/events.out.tfevents.1700000000.node1.77.0.v2", 5 * MIB, 1, NOISE },
  { STOKER_CLASS_LOG, "runs/exp/events.out.tfevents.1700000000.gpu3.example.ai", 5 * MIB, 1, NOISE },
  { STOKER_CLASS_LOG, "runs/exp/events.out.tfevents.1700000000.gpu3.example.sh", 5 * MIB, 1, NOISE },
  { STOKER_CLASS_LOG, "slurm-123456.out", 40 * KIB, 300, TEXT },
  { STOKER_CLASS_LOG, "logs/rank0.txt", MIB, 64, TEXT },
  { STOKER_CLASS_LOG, "run/train.log", MIB, 5, TEXT },
  { STOKER_CLASS_LOG, "run/train.log.1", 10 * MIB, 5, TEXT },
  { STOKER_CLASS_LOG, "run/log.txt", MIB, 5, TEXT },
  { STOKER_CLASS_LOG, "wandb/run-20240101_120000-abc/run-abc.wandb", 3 * MIB, 4, NOISE },
  /* Tensors */
  { STOKER_CLASS_TENSOR, "graph/node_feat.npy", 50 * GIB, 3, NUMPY },
  { STOKER_CLASS_TENSOR, "stats/mean.npz", 4 * KIB, 2, ZIP },
  { STOKER_CLASS_TENSOR, "cache/embeddings.pt", 6 * GIB, 3, TORCH },
  { STOKER_CLASS_TENSOR, "arrays/matrix", GIB, 2, NUMPY },
  /* Misleading names */
  { STOKER_CLASS_DATASET, "catalog/items.csv", 9 * MIB, 3, TEXT },
  { STOKER_CLASS_DATASET, "dialog/0001.json", 2 * KIB, 5000, JSON },
  { STOKER_CLASS_DATASET, "train/log/00017.jpg", 90 * KIB, 800, JPEG },
  { STOKER_CLASS_DATASET, "train/model/00017.png", 90 * KIB, 800, PNG },
  { STOKER_CLASS_DATASET, "models/chair/0001.obj", 2 * MIB, 900, TEXT },
  { STOKER_CLASS_DATASET, "labels/000123.json", KIB, 1000000, JSON },
  { STOKER_CLASS_DATASET, "data/train/latent_000123.pt", 64 * KIB, 90000, TORCH },
  { STOKER_CLASS_DATASET, "data/train/000123.safetensors", 64 * KIB, 90000, SAFETENSORS },
  { STOKER_CLASS_DATASET, "latents/000123.safetensors", 64 * KIB, 90000, SAFETENSORS },
  { STOKER_CLASS_DATASET, "data/galaxies.h5", 80 * GIB, 2, HDF },
  { STOKER_CLASS_DATASET, "scans/a", 300 * KIB, 3, JPEG },
  { STOKER_CLASS_MODEL, "data/llm/model-00120-of-00163.safetensors", 4 * GIB, 175, SAFETENSORS },
  { STOKER_CLASS_MODEL, "downloads/blob", 4 * GIB, 3, SAFETENSORS },
  { STOKER_CLASS_CONFIG, "train/config.json", KIB, 100000, JSON },
  { STOKER_CLASS_CONFIG, "train.py", 9 * KIB, 20, TEXT },
  { STOKER_CLASS_UNKNOWN, "bin/tool", 2 * MIB, 8, NOISE },
  { STOKER_CLASS_UNKNOWN, "notes", KIB, 8, TEXT },
};
G_STATIC_ASSERT (G_N_ELEMENTS (files) >= 100);

static void
test_labelled_files (void)
{
  guint wrong = 0;
  for (gsize i = 0; i < G_N_ELEMENTS (files); i++) {
    StokerFileFacts facts = { .path = files[i].path,
                              .size = files[i].size,
                              .siblings = files[i].siblings,
                              .head = (const void *)files[i].head,
                              .head_size = files[i].head_size };
    StokerClass klass = stoker_classify (NULL, &facts);
    if (klass != files[i].klass)
      g_test_message ("%s: %s, not %s", facts.path, stoker_class_traits (klass)->name,
                      stoker_class_traits (files[i].klass)->name);
    wrong += klass != files[i].klass;
  }
  g_assert_cmpuint (wrong, ==, 0);
}

static void
test_first_matching_rule_wins (void)
{
  const StokerClassRule list[] = { { .klass = STOKER_CLASS_LOG, .glob = "live-*" },
                                   { .klass = STOKER_CLASS_MODEL, .glob = "*.jpg" },
                                   { .klass = STOKER_CLASS_TENSOR, .glob = "/raw/*" } };
  g_autoptr (GArray) rules = g_array_new (FALSE, FALSE, sizeof (StokerClassRule));
  g_array_append_vals (rules, list, G_N_ELEMENTS (list));
  g_assert_cmpint (stoker_classify (rules, &(StokerFileFacts){ .path = "a/live-1.jpg" }), ==,
                   STOKER_CLASS_LOG);
  g_assert_cmpint (stoker_classify (rules, &(StokerFileFacts){ .path = "raw/1.jpg" }), ==,
                   STOKER_CLASS_MODEL);
  g_assert_cmpint (stoker_classify (rules, &(StokerFileFacts){ .path = "raw/a/1.png" }), ==,
                   STOKER_CLASS_TENSOR);
  g_assert_cmpint (stoker_classify (rules, &(StokerFileFacts){ .path = "a/raw/1.png" }), ==,
                   STOKER_CLASS_DATASET);
}

static void
test_shard_siblings (void)
{
  static const struct {
    const char *path;
    guint step;
    const char *sibling;
  } cases[] = {
    { "a/m-00001-of-00003.bin", 1, "a/m-00002-of-00003.bin" },
    { "a/m-00003-of-00003.bin", 1, "a/m-00001-of-00003.bin" },
    { "a/m-00002-of-00003.bin", 3, NULL },
    { "c.data-00001-of-00002", 1, "c.data-00000-of-00002" },
    { "m-9-of-12.gguf", 1, "m-10-of-12.gguf" },
    { "m-00004-of-00003.bin", 1, NULL },
    { "m-0-of-0.bin", 1, NULL },
    { "best-of-3.bin", 1, NULL },
    { "1-of-3/model.bin", 1, NULL },
  };
  for (gsize i = 0; i < G_N_ELEMENTS (cases); i++) {
    g_autofree char *sibling = stoker_shard_sibling (cases[i].path, cases[i].step);
    g_assert_cmpstr (sibling, ==, cases[i].sibling);
  }
}

int
main (int argc, char **argv)
{
  g_test_init (&argc, &argv, NULL);
  g_test_add_func ("/classify/labelled-files", test_labelled_files);
  g_test_add_func ("/classify/first-matching-rule-wins", test_first_matching_rule_wins);
  g_test_add_func ("/classify/shard-siblings", test_shard_siblings);
  return g_test_run ();
}
