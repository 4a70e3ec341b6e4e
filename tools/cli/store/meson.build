cli_sources += files('arguments.c', 'commands.c', 'ls.c', 'transfer.c', 'upkeep.c')
