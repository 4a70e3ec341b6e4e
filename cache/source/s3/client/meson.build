# libcurl is loaded when a bucket is first used, so only its headers are needed here.
libcurl = dependency('libcurl', version: '>= 7.75', required: get_option('s3'))

cache_libraries += static_library(
  'stoker-s3-client',
  files(
    'client.c',
    'credentials.c',
    'depth.c',
    'endpoint.c',
    libcurl.found() ? 'http.c' : 'no-http.c',
    'process.c',
    'profile.c',
    'providers.c',
    'refusal.c',
    'sign.c',
    'xml.c',
  ),
  dependencies: [
    cache_dependencies,
    jansson,
    libcurl.partial_dependency(compile_args: true, includes: true),
    cc.find_library('dl', required: false),
  ],
)
