stoker = executable(
  'stoker',
  files(
    'cli/client.c',
    'cli/launch.c',
    'cli/main.c',
    'cli/mount.c',
    'cli/output.c',
    'cli/paths.c',
    'cli/run.c',
    'cli/status.c',
    'cli/targets.c',
  ),
  dependencies: daemon,
  install: true,
)

subdir('share')
