xxhash = dependency('libxxhash', version: '>= 0.8.0')
has_dispatch = cc.has_function(
  'XXH3_64bits_withSeed_dispatch',
  prefix: '#include <xxh_x86dispatch.h>',
  dependencies: xxhash,
)

base = declare_dependency(
  include_directories: top,
  dependencies: [glib, threads],
  link_with: static_library(
    'stoker-base',
    files(
      'base/base.c',
      'base/buffer.c',
      'base/hash.c',
      'base/path.c',
      'base/pool.c',
      'base/private-dir.c',
      'base/ram.c',
      'base/table.c',
      'base/text.c',
    ),
    c_args: has_dispatch ? ['-DHAVE_XXH_DISPATCH'] : [],
    include_directories: top,
    dependencies: [glib, threads, xxhash],
  ),
)

# Each part adds its sources, public headers and dependencies to libstoker.
libstoker_sources = []
libstoker_headers = []
libstoker_dependencies = [base, jansson, zstd]
subdir('store')
subdir('scan')
subdir('graph')

# The project's own programs link it statically.
libstoker = declare_dependency(
  dependencies: libstoker_dependencies,
  link_with: libstoker_sources.length() == 0 ? [] : static_library(
    'stoker-static',
    libstoker_sources,
    dependencies: libstoker_dependencies,
  ),
)

subdir('mpi')
subdir('python')
