daemon_libraries += static_library(
  'stoker-vfs',
  files(
    'change.c',
    'locks.c',
    'moves.c',
    'notify.c',
    'provider.c',
    'request.c',
    'resent.c',
    'sticky-errors.c',
    'vfs.c',
  ),
  dependencies: daemon_dependencies,
)
