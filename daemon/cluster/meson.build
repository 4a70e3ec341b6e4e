daemon_sources += files('dialog.c', 'pieces.c', 'slots.c', 'warm.c')
