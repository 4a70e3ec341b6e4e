journal_library = static_library(
  'stoker-journal',
  files(
    'digest.c',
    'frames.c',
    'journal.c',
    'record.c',
    'spans.c',
    'step.c',
    'versions.c',
  ),
  dependencies: [cache_dependencies, jansson],
)
daemon_libraries += journal_library
