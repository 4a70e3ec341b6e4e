mpi = dependency('mpi', language: 'c', required: get_option('mpi'), include_type: 'system')

if mpi.found()
  libstoker_mpi_static = static_library(
    'stoker-mpi-static',
    files(
      'block.c',
      'context.c',
      'echo.c',
      'generation.c',
      'holdings.c',
      'persist.c',
      'restore.c',
      'segments.c',
      'team.c',
      'turns.c',
    ),
    dependencies: [libstoker, mpi],
    gnu_symbol_visibility: 'hidden',
  )
  libstoker_mpi = declare_dependency(dependencies: [libstoker, mpi], link_with: libstoker_mpi_static)

  # It needs more of libstoker than that exports, so it has a hidden copy, and the two must be of one release.
  libstoker_mpi_shared = shared_library(
    'stoker-mpi',
    objects: libstoker_mpi_static.extract_all_objects(recursive: false),
    dependencies: [libstoker, mpi],
    link_args: '-Wl,--exclude-libs,ALL',
    version: library_version,
    install: true,
    install_dir: library_dir,
  )
  install_headers('../include/stoker-mpi.h')
  import('pkgconfig').generate(
    name: 'stoker-mpi',
    description: 'Collective I/O on tensor stores and bigfile blocks',
    requires: 'stoker = ' + meson.project_version(),
    libraries: ['-L${libdir}', '-lstoker-mpi'],
  )
endif
