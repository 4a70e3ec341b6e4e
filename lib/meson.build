xxhash = dependency('libxxhash', version: '>= 0.8.0')

public_includes = include_directories('include')

base = declare_dependency(
  include_directories: [top, public_includes],
  dependencies: [glib, threads],
  link_with: static_library(
    'stoker-base',
    files(
      'base/base.c',
      'base/box.c',
      'base/buffer.c',
      'base/descriptor.c',
      'base/hash.c',
      'base/kernel.c',
      'base/lines.c',
      'base/parallel.c',
      'base/path.c',
      'base/pool.c',
      'base/pools.c',
      'base/private-dir.c',
      'base/ram.c',
      'base/table.c',
      'base/text.c',
      'base/thread.c',
      'base/trace.c',
    ),
    include_directories: [top, public_includes],
    gnu_symbol_visibility: 'hidden',
    dependencies: [glib, threads, xxhash, zlib],
  ),
)

# Each part adds its sources, public headers and dependencies to libstoker.
libstoker_sources = []
libstoker_headers = files('include/stoker.h', 'include/stoker-error.h')
libstoker_dependencies = [base, jansson, zstd]
subdir('store')
subdir('scan')
subdir('graph')
subdir('export')

libstoker_static = static_library(
  'stoker-static',
  libstoker_sources,
  dependencies: libstoker_dependencies,
  gnu_symbol_visibility: 'hidden',
)

# The project's own programs link it statically, and may use what the public headers leave out.
libstoker = declare_dependency(dependencies: libstoker_dependencies, link_with: libstoker_static)

# It exports what is marked STOKER_API.
libstoker_shared = shared_library(
  'stoker',
  link_whole: libstoker_static,
  dependencies: libstoker_dependencies,
  version: library_version,
  install: true,
  install_dir: library_dir,
)
install_headers(libstoker_headers)
import('pkgconfig').generate(
  name: 'stoker',
  description: 'Tensors persisted by their dirty rows, and bigfile blocks',
  libraries: ['-L${libdir}', '-lstoker'],
)

subdir('mpi')
subdir('python')
