cli_sources += files('commands.c', 'ls.c', 'transfer.c', 'upkeep.c')
