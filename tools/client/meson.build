client = declare_dependency(
  dependencies: daemon,
  link_with: static_library('stoker-client', 'client.c', 'output.c', dependencies: daemon),
)
