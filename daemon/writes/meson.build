subdir('journal')
subdir('through')
subdir('overlay')
subdir('flush')
daemon_libraries += static_library(
  'stoker-writes',
  files(
    'writes.c',
  ),
  c_args: fuse_arguments,
  dependencies: daemon_dependencies,
)
