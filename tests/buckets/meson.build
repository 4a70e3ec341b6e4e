executable('s3-driver', 's3-driver.c', dependencies: [cache, jansson])
executable(
  's3-driver-without-libcurl',
  's3-driver.c',
  '../../cache/source/s3/client/no-http.c',
  dependencies: [cache, jansson],
)
