daemon_libraries += static_library(
  'stoker-through',
  files(
    'apply.c',
    'open-inode.c',
    'through-files.c',
    'through.c',
    'upload-names.c',
    'write-behind.c',
  ),
  dependencies: daemon_dependencies,
)
