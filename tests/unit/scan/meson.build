test('scan', executable('test-scan', 'test-scan.c', dependencies: libstoker))
