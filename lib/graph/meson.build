libstoker_sources += files(
  'array.c',
  'edge-list.c',
  'files.c',
  'graph.c',
  'ids.c',
  'layout.c',
  'order.c',
  'partition.c',
  'permute.c',
  'record.c',
  'reopen.c',
  'resolve.c',
  'split.c',
  'text-column.c',
  'text-table.c',
  'write.c',
)
libstoker_dependencies += cc.find_library('m')

metis = cc.find_library('metis', has_headers: 'metis.h', required: get_option('metis'))
libstoker_sources += files(metis.found() ? 'metis.c' : 'no-metis.c')
libstoker_dependencies += metis
