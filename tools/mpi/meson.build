if mpi.found()
  stoker_mpi = executable(
    'stoker-mpi',
    files(
      '../cli/client.c',
      '../cli/output.c',
      'flush.c',
      'import.c',
      'link.c',
      'main.c',
      'order.c',
      'rivals.c',
      'rotations.c', 'round.c',
      'vigil.c',
      'warm.c',
    ),
    dependencies: [daemon, libstoker_mpi],
    install: true,
  )
endif
