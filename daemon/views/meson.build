daemon_sources += files('views.c')
