# The package is pure Python, so any interpreter of 3.10 or later can use the installed copy.
install_subdir(
  'stoker',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: ['__pycache__'],
)
