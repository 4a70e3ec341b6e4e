project(
  'stoker',
  'c',
  version: '0.1.0',
  meson_version: '>= 0.61',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-D_FILE_OFFSET_BITS=64',
  '-DSTOKER_VERSION="@0@"'.format(meson.project_version()),
  '-DGLIB_VERSION_MIN_REQUIRED=GLIB_VERSION_2_68',
  '-DGLIB_VERSION_MAX_ALLOWED=GLIB_VERSION_2_68',
  get_option('test_hooks') ? ['-DSTOKER_TEST_HOOKS'] : [],
  cc.get_supported_arguments(
    '-Wshadow',
    '-Wformat=2',
    '-Wmissing-prototypes',
    '-Wstrict-prototypes',
    '-Wvla',
    '-Wno-unused-parameter',
    '-fno-omit-frame-pointer',
  ),
  language: 'c',
)

top = include_directories('.')
threads = dependency('threads')
glib = dependency('glib-2.0', version: '>= 2.68', include_type: 'system')
jansson = dependency('jansson', version: '>= 2.13')
zlib = dependency('zlib')
zstd = dependency('libzstd')
fuse = dependency('fuse3', version: '>= 3.10', include_type: 'system')
python = import('python').find_installation(get_option('wheel') ? '' : 'python3')

# A wheel has the programs and libraries inside its package, and no links to them.
program_dir = get_option('wheel') ? python.get_install_dir() / 'stoker/bin' : get_option('bindir')
library_dir = get_option('wheel') ? python.get_install_dir() / 'stoker/lib' : get_option('libdir')
library_version = get_option('wheel') ? '0' : meson.project_version()

subdir('lib')
subdir('cache')
subdir('daemon')
subdir('tools')
if not get_option('wheel')
  subdir('systemd')
  subdir('docs')
  subdir('tests')
endif
