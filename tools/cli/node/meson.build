cli_sources += files(
  'checks.c',
  'commands.c',
  'doctor-source.c',
  'doctor.c',
  'in-place.c',
  'measure.c',
  'mount-helper.c',
  'mountpoint.c',
  'reload.c',
  'reports.c',
  'top.c',
)
