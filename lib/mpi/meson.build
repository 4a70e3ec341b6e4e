mpi = dependency('mpi', language: 'c', required: get_option('mpi'), include_type: 'system')

if mpi.found()
  libstoker_mpi = declare_dependency(
    dependencies: [libstoker, mpi],
    link_with: static_library('stoker-mpi-static', files('team.c', 'turns.c'), dependencies: [libstoker, mpi]),
  )
endif
