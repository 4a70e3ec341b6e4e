# The package is pure Python, so any interpreter of 3.10 or later can use the installed copy.
install_subdir(
  'stoker',
  install_dir: import('python').find_installation('python3').get_install_dir(),
  exclude_directories: ['__pycache__'],
)
