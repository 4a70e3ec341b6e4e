if mpi.found()
  stoker_mpi = executable(
    'stoker-mpi',
    files(
      'courier.c',
      'flush.c',
      'heartbeat.c',
      'import.c',
      'link.c',
      'main.c',
      'node.c',
      'order.c',
      'path-conflicts.c',
      'rotations.c',
      'round.c',
      'run.c',
      'share.c',
      'warm.c',
    ),
    dependencies: [client, libstoker_mpi],
    install: true,
    install_dir: program_dir,
    install_tag: 'runtime',
  )
endif
