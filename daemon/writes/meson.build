subdir('journal')
subdir('through')
subdir('overlay')
subdir('flush')
subdir('joined')
daemon_libraries += static_library(
  'stoker-writes',
  files(
    'unflushed.c',
    'writes.c',
  ),
  dependencies: daemon_dependencies,
)
