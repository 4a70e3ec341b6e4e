cache_libraries += static_library(
  'stoker-predict',
  files(
    'epochs.c',
    'file-pattern.c',
    'history.c',
    'predictor.c',
    'runs.c',
    'template.c',
    'tree-pattern.c',
    'usage.c',
  ),
  dependencies: cache_dependencies,
)
