unit_tests = [
  'acl',
  'chunks',
  'classify',
  'epochs',
  'eviction',
  'fetch',
  'file-pattern',
  'history',
  'index',
  'kernel',
  'links',
  'listing',
  'peers',
  'predictor',
  'racy',
  's3-endpoint',
  'spare-window',
  'table',
  'text',
  'thread',
  'tree-pattern',
  'units',
]

memory_source = declare_dependency(
  link_with: static_library('memory-source', 'memory-source.c', dependencies: cache_dependencies),
)

foreach name : unit_tests
  test(name, executable('test-' + name, 'test-' + name + '.c', dependencies: [memory_source, cache]))
endforeach
test('disk-table', executable('test-disk-table', 'test-disk-table.c', dependencies: daemon))
test('spans', executable('test-spans', 'test-spans.c', dependencies: daemon))
test('step-states', executable('test-step-states', 'test-step-states.c', dependencies: daemon))
overlay_test = executable(
  'test-overlay',
  'test-overlay.c',
  dependencies: [memory_source, daemon_dependencies],
  link_whole: overlay_library,
  link_with: below_overlay,
  link_args: '-Wl,--wrap=stoker_source_access,--wrap=stoker_source_look_at,--wrap=stoker_source_open_as',
)
test('overlay', overlay_test)
test(
  'nodes',
  executable(
    'test-nodes',
    'test-nodes.c',
    link_whole: state_library,
    link_with: protocol_library,
    dependencies: cache,
  ),
)

subdir('store')
subdir('scan')
