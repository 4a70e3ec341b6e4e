if mpi.found()
  stoker_mpi = executable(
    'stoker-mpi',
    files('../cli/client.c', '../cli/output.c', 'import.c', 'link.c', 'main.c', 'vigil.c', 'warm.c'),
    dependencies: [daemon, libstoker_mpi],
    install: true,
  )
endif
