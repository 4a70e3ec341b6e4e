cache_libraries += static_library(
  'stoker-model',
  files(
    'acl.c',
    'aliases.c',
    'attr.c',
    'classify.c',
    'creds.c',
    'freshness.c',
    'links.c',
    'listing.c',
    'racy.c',
    'ranges.c',
    'units.c',
  ),
  dependencies: cache_dependencies,
)
