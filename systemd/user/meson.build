configure_file(
  input: 'stoker@.service.in',
  output: 'stoker@.service',
  configuration: settings,
  install_dir: 'lib/systemd/user',
)
