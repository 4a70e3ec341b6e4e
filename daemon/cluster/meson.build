daemon_sources += files('dialog.c', 'flush.c', 'pieces.c', 'slots.c', 'warm.c')
