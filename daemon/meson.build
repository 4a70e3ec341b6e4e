daemon_sources = files(
  'acls.c',
  'backing.c',
  'change.c',
  'changed.c',
  'check-costs.c',
  'commands.c',
  'control.c',
  'fences.c',
  'guardian.c',
  'handles.c',
  'mounts.c',
  'moves.c',
  'name-arena.c',
  'node-versions.c',
  'nodes.c',
  'notify.c',
  'open-file.c',
  'openers.c',
  'ops-change.c',
  'ops-dir.c',
  'ops-file.c',
  'ops-locks.c',
  'ops-names.c',
  'options.c',
  'provider.c',
  'recheck.c',
  'refresh.c',
  'request.c',
  'serve.c',
  'session.c',
  'settings.c',
  'source-lookup.c',
  'source-open.c',
  'source-read.c',
  'stable.c',
  'status.c',
  'wire.c',
)
daemon_dependencies = [cache, fuse, jansson]
subdir('cluster')
subdir('views')
subdir('writes')
subdir('service')
fuse_api = fuse.version().version_compare('>= 3.12') ? '312' : '35'

daemon = declare_dependency(
  dependencies: daemon_dependencies,
  compile_args: ['-DFUSE_USE_VERSION=' + fuse_api],
  link_with: static_library(
    'stoker-daemon',
    daemon_sources,
    c_args: ['-DFUSE_USE_VERSION=' + fuse_api],
    dependencies: daemon_dependencies,
  ),
)
