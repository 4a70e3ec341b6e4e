subdir('unit')
subdir('fuzz')
subdir('mpi')
subdir('buckets')
