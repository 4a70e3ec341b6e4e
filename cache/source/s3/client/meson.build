# libcurl is loaded when a bucket is first used, so only its headers are needed here.
has_libcurl = cc.has_header_symbol('curl/curl.h', 'CURLOPT_AWS_SIGV4', required: get_option('s3'))

cache_libraries += static_library(
  'stoker-s3-client',
  files(
    'choice.c',
    'client.c',
    'credentials.c',
    'depth.c',
    'endpoint.c',
    has_libcurl ? 'http.c' : 'no-http.c',
    'process.c',
    'profile.c',
    'providers.c',
    'refusal.c',
    'sign.c',
    'trust.c',
    'xml.c',
  ),
  dependencies: [cache_dependencies, jansson, cc.find_library('dl', required: false)],
)
