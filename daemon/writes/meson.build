daemon_sources += files(
  'apply.c',
  'held.c',
  'keeping.c',
  'through-files.c',
  'through.c',
  'writes.c',
)
