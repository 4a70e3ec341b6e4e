subdir('client')

cli_sources = files(
  'cli/cache.c',
  'cli/job-size.c',
  'cli/launch.c',
  'cli/main.c',
  'cli/mount.c',
  'cli/paths.c',
  'cli/run-node.c',
  'cli/run.c',
  'cli/status.c',
  'cli/sync.c',
  'cli/targets.c',
)
cli_dependencies = [client, daemon, libstoker]
subdir('cli/store')
subdir('cli/scan')
subdir('cli/graph')
subdir('cli/node')

stoker = executable(
  'stoker',
  cli_sources,
  dependencies: cli_dependencies,
  install: true,
  install_dir: program_dir,
  install_tag: 'runtime',
)

subdir('mpi')
if not get_option('wheel')
  subdir('rig/slowshare')
endif
subdir('packaging')
