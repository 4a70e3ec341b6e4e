foreach name : mpi.found() ? ['stoker', 'stoker-mpi'] : ['stoker']
  install_data('stoker.bash', rename: name, install_dir: get_option('datadir') / 'bash-completion/completions')
endforeach
install_data('stoker.zsh', rename: '_stoker', install_dir: get_option('datadir') / 'zsh/site-functions')
