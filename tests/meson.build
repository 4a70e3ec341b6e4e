subdir('unit')
subdir('fuzz')
subdir('mpi')
