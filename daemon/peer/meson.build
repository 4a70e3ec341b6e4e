daemon_libraries += static_library('stoker-peer-link', files('peer.c'), dependencies: daemon_dependencies)
