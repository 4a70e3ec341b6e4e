settings = {
  'bindir': get_option('prefix') / get_option('bindir'),
  'lifecycle': '\n'.join([
    'SyslogIdentifier=stoker',
    '# The supervisor replaces a serving process that is silent for this long, and systemd the supervisor.',
    'WatchdogSec=60s',
    'Restart=on-failure',
    'RestartPreventExitStatus=2',
    'RestartSec=2s',
    'OOMPolicy=continue',
    'KillMode=mixed',
    '# A drain extends this for as long as it makes progress.',
    'TimeoutStopSec=90s',
  ]),
}

configure_file(
  input: 'stoker@.service.in',
  output: 'stoker@.service',
  configuration: settings,
  install_dir: 'lib/systemd/system',
)
if mpi.found()
  configure_file(
    input: 'stoker-flush@.service.in',
    output: 'stoker-flush@.service',
    configuration: settings,
    install_dir: 'lib/systemd/system',
  )
endif
subdir('user')

configure_file(
  input: 'mount.stoker.in',
  output: 'mount.stoker',
  configuration: settings,
  install_dir: get_option('sbindir'),
  install_mode: 'rwxr-xr-x',
)
install_data('stoker-alerts.yml', 'stoker-dashboard.json', install_dir: get_option('datadir') / 'stoker')
install_data('example.conf', 'example.flush', install_dir: get_option('datadir') / 'doc/stoker/examples')
