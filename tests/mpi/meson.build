if mpi.found()
  executable(
    'driver',
    'driver.c',
    include_directories: public_includes,
    dependencies: [glib, mpi],
    link_with: [libstoker_shared, libstoker_mpi_shared],
  )
endif
