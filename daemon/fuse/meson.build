daemon_libraries += static_library(
  'stoker-fuse',
  files(
    'acls.c',
    'kernel.c',
    'loop.c',
    'ops-change.c',
    'ops-dir.c',
    'ops-file.c',
    'ops-locks.c',
    'ops-names.c',
    'session.c',
    'tunnel-server.c',
  ),
  c_args: fuse_arguments,
  dependencies: daemon_dependencies,
)
