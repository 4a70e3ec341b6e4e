libstoker_sources += files('export.c', 'verify.c', 'views.c')
