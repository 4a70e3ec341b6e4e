libstoker_sources += files(
  'library.c',
)
libstoker_dependencies += dependency('zlib')
