install_subdir(
  meson.current_source_dir(),
  install_dir: get_option('datadir') / 'doc/stoker',
  strip_directory: true,
  exclude_directories: ['man'],
  exclude_files: ['meson.build'],
)
install_man('man/stoker.conf.5', 'man/mount.stoker.8')

# The commands' pages are made from their --help, so that the two cannot differ.
if meson.can_run_host_binaries() and get_option('b_sanitize') == 'none'
  custom_target(
    output: 'stoker.1',
    command: [python, files('man/from-help.py'), stoker],
    capture: true,
    install: true,
    install_dir: get_option('mandir') / 'man1',
  )
  if mpi.found()
    custom_target(
      output: 'stoker-mpi.1',
      command: [python, files('man/from-help.py'), stoker_mpi],
      capture: true,
      install: true,
      install_dir: get_option('mandir') / 'man1',
    )
  endif
endif
