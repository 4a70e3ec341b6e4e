daemon_dependencies = [cache, fuse, jansson, libstoker]
daemon_libraries = []
fuse_arguments = ['-DFUSE_USE_VERSION=35']

subdir('protocol')
subdir('config')
subdir('state')
subdir('vfs')
subdir('reads')
subdir('writes')
subdir('views')
subdir('fuse')
subdir('peer')
subdir('control')
daemon_libraries += static_library(
  'stoker-serve',
  files('cache-lock.c', 'health.c', 'journal-dirs.c', 'serve.c', 'settings.c'),
  c_args: fuse_arguments,
  dependencies: daemon_dependencies,
)
subdir('supervisor')

daemon = declare_dependency(
  dependencies: daemon_dependencies,
  compile_args: fuse_arguments,
  link_with: daemon_libraries,
)
