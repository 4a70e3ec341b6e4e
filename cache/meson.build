cache_dependencies = [base, zstd, cc.find_library('m'), dependency('sqlite3', version: '>= 3.31')]
cache_libraries = []

subdir('model')
subdir('predict')
subdir('source/s3/client')
subdir('source')
subdir('chunks')
subdir('peer')
subdir('index')
subdir('fetch')
subdir('prefetch')
cache_libraries += static_library(
  'stoker-cache',
  files('cache.c', 'ranges.c', 'written.c'),
  dependencies: cache_dependencies,
)

cache = declare_dependency(dependencies: cache_dependencies, link_with: cache_libraries)
