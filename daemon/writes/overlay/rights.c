#include "daemon/writes/overlay/rights.h"

#include "cache/model/acl.h"
#include "daemon/writes/overlay/acl-rules.h"
#include "daemon/writes/overlay/dirs.h"
#include "daemon/writes/through/upload-names.h"
#include "lib/base/path.h"

#include <linux/limits.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#define PROBE_TIMEOUT STOKER_SECOND /* a source that hangs must not stop a save */
#define RETRY_AFTER (5 * STOKER_SECOND)
#define MOST_PROBES 1024

/* All that the outcome of making a file may depend on. Compared as bytes. */
typedef struct {
  const StokerCreds *creds;
  guint32 device, umask, nfs4_acl_hash;
  guint16 is_setgid, has_default_acl;
} Setting;

typedef struct {
  Setting setting;
  gint64 begun_at;
  gboolean is_running, is_known;
  const StokerCreds *acts_as;
  gboolean takes_dirs_group, is_fixed;
  mode_t allowed; /* of the permission bits, or if they are fixed, those */
  GBytes *acl;    /* under an NFSv4 ACL, the default ACL that comes closest */
} Probe;

struct StokerRights {
  pthread_mutex_t lock; /* innermost; guards the rest, and all probes */
  pthread_cond_t ended;
  GPtrArray *probes; /* never freed */
};

StokerRights *
stoker_rights_new (void)
{
  StokerRights *rights = g_new0 (StokerRights, 1);
  rights->probes = g_ptr_array_new ();
  return rights;
}

void
stoker_new_rights_clear (StokerNewRights *rights)
{
  g_clear_pointer (&rights->acl, g_bytes_unref);
}

/* Probing */

typedef struct {
  StokerOverlay *overlay;
  Probe *probe;
  char *path;
  gid_t dirs_group;
} ProbeJob;

static gid_t
gid_of (const StokerCreds *creds)
{
  return creds ? creds->gid : getegid ();
}

static gboolean
is_local (StokerSource *source, const StokerCreds *creds, const char *path)
{
  g_autofree char *dir = stoker_path_parent (path);
  stoker_autofd int fd = stoker_source_open_as (source, creds, dir, O_PATH, 0, NULL);
  g_autofree char *by_fd = g_strdup_printf ("/proc/self/fd/%d", fd);
  struct statfs fs;
  return fd >= 0 && fstatfs (fd, &fs) == 0 && (fs.f_type == TMPFS_MAGIC || stoker_is_local_disk (by_fd));
}

static gboolean
always (void *unused)
{
  return TRUE;
}

static GBytes *
read_nfs4_acl (const StokerCreds *creds, int fd, mode_t mode)
{
  g_autofree char *bytes = g_malloc (XATTR_SIZE_MAX);
  gssize size = stoker_source_get_xattr (creds, fd, STOKER_NFS4_ACL, bytes, XATTR_SIZE_MAX);
  g_autoptr (GBytes) acl = size < 0 ? NULL : stoker_acl_from_nfs4 (bytes, size);
  return stoker_acl_with_mode (acl, mode);
}

static int
make_sample (const ProbeJob *job, Probe *found)
{
  StokerSource *source = stoker_cache_source (job->overlay->vfs->cache);
  const StokerCreds *creds = found->setting.creds;
  StokerAttr made = { 0 }, changed = { 0 };
  stoker_source_act_for (&(StokerRequester){ found->setting.umask, always, NULL });
  int fd = stoker_source_open_as (source, creds, job->path, O_WRONLY | O_CREAT | O_EXCL, ACCESSPERMS, &made);
  stoker_source_act_for (NULL);
  if (fd < 0)
    return fd;
  found->allowed = made.mode & ACCESSPERMS;
  found->acl = found->setting.nfs4_acl_hash ? read_nfs4_acl (creds, fd, made.mode) : NULL;
  if (!found->acl && !found->setting.has_default_acl && found->allowed != ACCESSPERMS) {
    StokerAttrChange other = { STOKER_SET_MODE, { .mode = found->allowed ^ S_IXUSR } };
    int result = stoker_source_set_attrs (creds, fd, &other);
    found->is_fixed = (result == 0 || result == -EPERM || result == -EOPNOTSUPP || result == -ENOSYS)
                      && stoker_source_look (source, fd, TRUE, &changed) == 0 && changed.mode == made.mode;
  }
  stoker_close (&fd);
  stoker_source_remove (source, creds, job->path, FALSE);

  gboolean is_mapped = made.uid != stoker_uid_of (creds), has_dirs_group = made.gid == job->dirs_group;
  found->takes_dirs_group = !is_mapped && has_dirs_group && made.gid != gid_of (creds);
  if (is_mapped || (made.gid != gid_of (creds) && !has_dirs_group))
    found->acts_as = stoker_creds_intern (made.uid, made.gid, NULL, 0);
  return 0;
}

static void
run_probe (void *data)
{
  g_autofree ProbeJob *job = data;
  g_autofree char *path = job->path;
  StokerRights *rights = job->overlay->rights;
  Setting setting = job->probe->setting; /* never changes */
  Probe found = { .setting = setting, .acts_as = setting.creds, .allowed = ACCESSPERMS };
  found.is_known = is_local (stoker_cache_source (job->overlay->vfs->cache), setting.creds, path)
                   || make_sample (job, &found) == 0;
  found.begun_at = stoker_now ();
  STOKER_LOCK_GUARD (&rights->lock);
  *job->probe = found;
  pthread_cond_broadcast (&rights->ended);
}

static Probe *
find_probe_locked (StokerRights *rights, const Setting *setting)
{
  for (guint i = 0; i < rights->probes->len; i++)
    if (memcmp (&((Probe *)rights->probes->pdata[i])->setting, setting, sizeof *setting) == 0)
      return rights->probes->pdata[i];
  if (rights->probes->len == MOST_PROBES)
    return NULL;
  Probe *probe = g_memdup2 (&(Probe){ .setting = *setting }, sizeof *probe);
  g_ptr_array_add (rights->probes, probe);
  return probe;
}

static gboolean
is_due (const Probe *probe)
{
  return !probe->is_known && !probe->is_running
         && (!probe->begun_at || stoker_now () - probe->begun_at > RETRY_AFTER);
}

/* In @dir, or the nearest directory above it that the source has. Its name is that of a stale upload, should
 * it be left behind. */
static char *
sample_path (StokerOverlay *overlay, const StokerItem *dir, gid_t *dirs_group)
{
  STOKER_LOCK_GUARD (&overlay->lock);
  while (!stoker_item_is_on_share (dir) && dir->names)
    dir = ((const StokerStagedName *)dir->names->data)->dir;
  *dirs_group = dir->on_share.gid;
  g_autofree char *path = stoker_nodes_path (overlay->vfs->nodes, dir->node);
  g_autofree char *what = g_strdup_printf ("%" G_GINT64_MODIFIER "x", overlay->next_id++);
  g_autofree char *name = stoker_upload_name (what);
  return path ? stoker_path_join (path, name) : NULL;
}

/* Leaves @found as it is if the source does not tell. */
static int
probe (StokerOverlay *overlay, const StokerCall *call, const StokerItem *dir, const Setting *setting,
       Probe *found)
{
  StokerRights *rights = overlay->rights;
  ProbeJob job = { .overlay = overlay };
  STOKER_LOCK_GUARD (&rights->lock);
  Probe *known = job.probe = find_probe_locked (rights, setting);
  if (!known)
    return 0;
  if (!call && (is_due (known) || (known->is_running && stoker_now () < known->begun_at + PROBE_TIMEOUT)))
    return -EAGAIN;
  if (call && is_due (known)) {
    known->begun_at = stoker_now ();
    known->is_running = TRUE;
    pthread_mutex_unlock (&rights->lock);
    job.path = sample_path (overlay, dir, &job.dirs_group);
    pthread_mutex_lock (&rights->lock);
    known->is_running = job.path != NULL;
    if (job.path)
      stoker_pool_push (stoker_pool (STOKER_POOL_TRANSFER), run_probe, g_memdup2 (&job, sizeof job));
  }
  gint64 deadline = known->begun_at + MIN (PROBE_TIMEOUT, overlay->vfs->options->source_timeout / 2);
  while (call && known->is_running && stoker_wait_until (&rights->ended, &rights->lock, deadline))
    continue;
  *found = known->is_known ? *known : *found;
  return 0;
}

/* Predicting */

static mode_t
predict_mode (const StokerChangeRequest *change, const Probe *found, GBytes *acl)
{
  if (S_ISLNK (change->mode))
    return change->mode;
  if (acl)
    return change->unmasked_mode & (~ACCESSPERMS | stoker_acl_mode (acl));
  if (!found->is_fixed)
    return change->mode & (~ACCESSPERMS | found->allowed);
  mode_t searches = S_ISDIR (change->mode) ? (found->allowed & (S_IRUSR | S_IRGRP | S_IROTH)) >> 2 : 0;
  return (change->mode & S_IFMT) | found->allowed | searches;
}

int
stoker_rights_predict (const StokerChangeRequest *change, const StokerCall *call, StokerItem *dir,
                       StokerNewRights *rights)
{
  StokerOverlay *overlay = stoker_overlay_of (change->request.vfs);
  const StokerCreds *creds = change->request.creds;
  g_autoptr (GBytes) acl = NULL;
  Setting setting = { .creds = creds };
  int result = stoker_dirs_default_acl (overlay, call, dir, &acl, &setting.nfs4_acl_hash);
  if (result < 0)
    return result;
  gid_t dirs_group = 0;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    dirs_group = dir->attr.gid;
    setting.device = dir->attr.device;
    setting.is_setgid = (dir->attr.mode & S_ISGID) != 0;
  }
  setting.has_default_acl = acl != NULL;
  /* Whether an NFSv4 ACL overrules the umask depends on the client and the server. */
  setting.umask = setting.nfs4_acl_hash ? change->unmasked_mode & ~change->mode : 0;
  Probe found = { .acts_as = creds, .allowed = ACCESSPERMS };
  result = probe (overlay, call, dir, &setting, &found);
  if (result < 0)
    return result;

  GBytes *inherited = S_ISLNK (change->mode) ? NULL : acl ? acl : found.acl;
  *rights = (StokerNewRights){
    .uid = stoker_uid_of (found.acts_as),
    .gid = setting.is_setgid || found.takes_dirs_group ? dirs_group : gid_of (found.acts_as),
    .mode = predict_mode (change, &found, inherited)
            | (S_ISDIR (change->mode) && setting.is_setgid ? S_ISGID : 0),
    .acl = inherited ? g_bytes_ref (inherited) : NULL,
    .is_unsure = setting.nfs4_acl_hash && !inherited,
  };
  return 0;
}

int
stoker_rights_load_acl (StokerOverlay *overlay, const StokerCall *call, StokerItem *item)
{
  StokerVfs *vfs = overlay->vfs;
  StokerAttr on_share;
  {
    STOKER_LOCK_GUARD (&overlay->lock);
    on_share = item->on_share;
    if (!vfs->options->allow_other || !stoker_item_is_on_share (item) || item->has_own_mode)
      return 0;
  }
  if (!call)
    return -EAGAIN;
  g_autofree char *path = stoker_nodes_path (vfs->nodes, item->node);
  g_autoptr (GBytes) acl = NULL;
  if (path)
    stoker_source_read_acl (stoker_cache_source (vfs->cache), &(StokerCall){ .creds = call->creds }, path,
                            &on_share, &acl);
  STOKER_LOCK_GUARD (&overlay->lock);
  g_clear_pointer (&item->acl, g_bytes_unref);
  item->acl = g_steal_pointer (&acl);
  return 0;
}

/* Deciding */

/* One outside a setgid directory shows the user's own group. */
static Probe
known_of (StokerOverlay *overlay, const StokerCreds *creds, const StokerItem *item)
{
  Probe best = { .acts_as = creds };
  STOKER_LOCK_GUARD (&overlay->rights->lock);
  for (guint i = 0; i < overlay->rights->probes->len; i++) {
    const Probe *each = overlay->rights->probes->pdata[i];
    if (each->is_known && each->setting.creds == creds && each->setting.device == item->attr.device
        && (!best.is_known || best.setting.is_setgid))
      best = *each;
  }
  return best;
}

const StokerCreds *
stoker_rights_creds (StokerOverlay *overlay, const StokerCreds *creds, const StokerItem *item)
{
  return known_of (overlay, creds, item).acts_as;
}

gboolean
stoker_rights_are_fixed (StokerOverlay *overlay, const StokerCreds *creds, const StokerItem *item)
{
  return known_of (overlay, creds, item).is_fixed;
}

gboolean
stoker_item_permits_locked (StokerOverlay *overlay, const StokerItem *item, const StokerCreds *creds,
                            int mask)
{
  StokerAttr attr = item->attr;
  attr.mode &= item->is_for_owner_alone && !stoker_item_is_on_share (item) ? ~(S_IRWXG | S_IRWXO) : ~0;
  return stoker_acl_permits (item->acl, &attr, stoker_rights_creds (overlay, creds, item), mask);
}
