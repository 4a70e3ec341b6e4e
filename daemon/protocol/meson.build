protocol_library = static_library(
  'stoker-protocol',
  files(
    'exchange.c',
    'link.c',
    'mounts.c',
    'prometheus.c',
    'systemd.c',
    'tunnel.c',
    'unsent.c',
    'wire.c',
  ),
  dependencies: daemon_dependencies,
)
daemon_libraries += protocol_library
