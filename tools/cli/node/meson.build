cli_sources += files(
  'commands.c',
  'doctor.c',
  'in-place.c',
  'mount-helper.c',
  'reload.c',
  'reports.c',
  'top.c',
)
