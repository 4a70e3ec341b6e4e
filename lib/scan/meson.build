libstoker_sources += files(
  'chunk.c',
  'columns.c',
  'draw.c',
  'kernels.c',
  'loaders.c',
  'pass.c',
  'program.c',
  'scan.c',
  'split.c',
  'where.c',
)
libstoker_headers += files('../include/stoker-scan.h')
libstoker_dependencies += cc.find_library('m', required: false)
