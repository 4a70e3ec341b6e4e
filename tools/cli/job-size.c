/* Tells a job of several nodes that --writes back does not order them. */
#include "tools/cli/cli.h"

static guint64
number_in (const char *variable)
{
  const char *text = g_getenv (variable);
  return text && g_ascii_isdigit (*text) ? g_ascii_strtoull (text, NULL, 10) : 0;
}

/* torchrun takes a count, or a range as MIN:MAX. */
static gboolean
may_be_several (const char *count)
{
  const char *colon = count ? strchr (count, ':') : NULL;
  return count && g_ascii_strtoll (colon ? colon + 1 : count, NULL, 10) > 1;
}

/* Numbers are counts of slots, and what follows a colon is a port. */
static gboolean
names_several_hosts (const char *list)
{
  g_auto (GStrv) words = g_strsplit_set (list ? list : "", " \t\n,[]\"", -1);
  const char *first = NULL;
  for (char **word = words; *word; word++) {
    (*word)[strcspn (*word, ":")] = '\0';
    if (!(*word)[strspn (*word, "0123456789")])
      continue;
    if (first && !g_str_equal (first, *word))
      return TRUE;
    first = *word;
  }
  return FALSE;
}

static const char *
sign_in_environment (void)
{
  static const char *const node_counts[] = { "SLURM_JOB_NUM_NODES",
                                             "SLURM_NNODES",
                                             "SLURM_STEP_NUM_NODES",
                                             "GROUP_WORLD_SIZE",
                                             "PET_NNODES",
                                             "OMPI_MCA_orte_num_nodes",
                                             "PBS_NUM_NODES",
                                             "NHOSTS",
                                             "FLUX_JOB_NNODES",
                                             "AWS_BATCH_JOB_NUM_NODES",
                                             "HOROVOD_CROSS_SIZE",
                                             "CROSS_SIZE",
                                             "NNODES",
                                             "NUM_NODES",
                                             "STOKER_NODE_COUNT" };
  static const char *const node_ranks[] = { "SLURM_NODEID", "GROUP_RANK", "NODE_RANK" };
  static const char *const ranks_in_all_and_here[][2] = {
    { "WORLD_SIZE", "LOCAL_WORLD_SIZE" },
    { "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE" },
    { "PMI_SIZE", "MPI_LOCALNRANKS" },
    { "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE" },
  };
  static const char *const host_lists[] = { "LSB_MCPU_HOSTS", "LSB_HOSTS", "SM_HOSTS",
                                            "TPU_WORKER_HOSTNAMES" };

  for (gsize i = 0; i < G_N_ELEMENTS (node_counts); i++)
    if (may_be_several (g_getenv (node_counts[i])))
      return node_counts[i];
  for (gsize i = 0; i < G_N_ELEMENTS (node_ranks); i++)
    if (number_in (node_ranks[i]))
      return node_ranks[i];
  for (gsize i = 0; i < G_N_ELEMENTS (ranks_in_all_and_here); i++) {
    guint64 here = number_in (ranks_in_all_and_here[i][1]);
    if (here && number_in (ranks_in_all_and_here[i][0]) > here)
      return ranks_in_all_and_here[i][0];
  }
  for (gsize i = 0; i < G_N_ELEMENTS (host_lists); i++)
    if (names_several_hosts (g_getenv (host_lists[i])))
      return host_lists[i];

  const char *file = g_getenv ("PBS_NODEFILE");
  g_autofree char *hosts = NULL;
  if (file && g_file_test (file, G_FILE_TEST_IS_REGULAR))
    g_file_get_contents (file, &hosts, NULL, NULL);
  return names_several_hosts (hosts) ? "PBS_NODEFILE" : NULL;
}

/* A launcher that `stoker run` starts has not set its variables yet. */
static const char *
sign_in_command (char **command)
{
  static const char *const flags[] = { "--nnodes", "--num_nodes", "--num-nodes", "--num_machines" };
  for (char **word = command; word && *word; word++)
    for (gsize i = 0; i < G_N_ELEMENTS (flags); i++) {
      const char *rest = g_str_has_prefix (*word, flags[i]) ? *word + strlen (flags[i]) : NULL;
      if (rest && may_be_several (*rest == '=' ? rest + 1 : *rest ? NULL : word[1]))
        return flags[i];
    }
  return NULL;
}

void
stoker_cli_warn_of_several_nodes (const StokerOptions *options, char **command)
{
  if (options->writes != STOKER_WRITES_BACK || options->read_only)
    return;
  const char *sign = sign_in_environment ();
  sign = sign ? sign : sign_in_command (command);
  if (sign)
    fprintf (stderr,
             "stoker: warning: %s shows a job of several nodes, but --writes back orders one node's changes "
             "only, so a checkpoint that several nodes write can be loaded with old and new shards mixed; "
             "--writes through is safe, as is --writes collective under `stoker-mpi run`\n",
             sign);
}
