commands = mpi.found() ? ['stoker', 'stoker-mpi'] : ['stoker']

if get_option('wheel')
  foreach name : commands
    configure_file(
      input: 'launch.py',
      output: name,
      copy: true,
      install_dir: get_option('bindir'),
      install_tag: 'runtime',
    )
  endforeach
  subdir_done()
endif

foreach name : commands
  install_data('stoker.bash', rename: name, install_dir: get_option('datadir') / 'bash-completion/completions')
endforeach
install_data('stoker.zsh', rename: '_stoker', install_dir: get_option('datadir') / 'zsh/site-functions')
