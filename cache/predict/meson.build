cache_libraries += static_library(
  'stoker-predict',
  files(
    'epochs.c',
    'file-pattern.c',
    'tree-pattern.c',
  ),
  dependencies: cache_dependencies,
)
