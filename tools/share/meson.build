slowshare = executable(
  'slowshare',
  files('caller.c', 'control.c', 'filesystem.c', 'link.c', 'loop.c', 'main.c', 'nodes.c'),
  c_args: '-DFUSE_USE_VERSION=35',
  include_directories: top,
  dependencies: [fuse, glib, threads],
)
