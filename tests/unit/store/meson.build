foreach name : ['blocks', 'commits', 'views']
  test(
    'store-' + name,
    executable('test-' + name, 'test-' + name + '.c', 'fixture.c', dependencies: libstoker),
    timeout: 120,
  )
endforeach
