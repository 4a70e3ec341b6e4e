daemon_libraries += static_library(
  'stoker-control',
  files(
    'callers.c',
    'cluster/cluster.c',
    'cluster/dialog.c',
    'cluster/flush.c',
    'cluster/share.c',
    'cluster/warm.c',
    'commands.c',
    'control.c',
    'metrics.c',
    'public.c',
    'reload.c',
    'status.c',
    'sync.c',
  ),
  dependencies: daemon_dependencies,
)
