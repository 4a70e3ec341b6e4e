daemon_libraries += static_library(
  'stoker-joined',
  files(
    'claimed.c',
    'heard.c',
    'joined.c',
    'lease.c',
    'revoke.c',
  ),
  dependencies: daemon_dependencies,
)
