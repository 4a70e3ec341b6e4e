subdir('share')
