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
  'mpirun': '\n'.join([
    'Type=exec',
    'Environment=MPIRUN=mpirun OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1',
    '# mpirun passes this signal on, and the ranks finish their work. After SIGTERM it would kill them at once.',
    'KillSignal=SIGUSR1',
    'KillMode=mixed',
    'Restart=always',
    'RestartSec=10s',
  ]),
}

configure_file(
  input: 'stoker@.service.in',
  output: 'stoker@.service',
  configuration: settings,
  install_dir: 'lib/systemd/system',
)
foreach unit : mpi.found() ? ['stoker-flush@.service', 'stoker-share@.service'] : []
  configure_file(input: unit + '.in', output: unit, configuration: settings, install_dir: 'lib/systemd/system')
endforeach
subdir('user')

configure_file(
  input: 'mount.stoker.in',
  output: 'mount.stoker',
  configuration: settings,
  install_dir: get_option('sbindir'),
  install_mode: 'rwxr-xr-x',
)
install_data('stoker-alerts.yml', 'stoker-dashboard.json', install_dir: get_option('datadir') / 'stoker')
install_data(
  'example.conf',
  'example.flush',
  'example.share',
  install_dir: get_option('datadir') / 'doc/stoker/examples',
)
