daemon_libraries += static_library(
  'stoker-protocol',
  files(
    'link.c',
    'mounts.c',
    'prometheus.c',
    'slots.c',
    'systemd.c',
    'tunnel.c',
    'unsent.c', 'wire.c',
  ),
  c_args: fuse_arguments,
  dependencies: daemon_dependencies,
)
