#compdef stoker stoker-mpi
# Completion for zsh. Commands and flags come from --help.
if ((CURRENT == 2)); then
  compadd -- $($words[1] --help | sed -nE 's/^(  |stoker-mpi )([a-z]+) .*/\2/p')
elif [[ $PREFIX == -* ]]; then
  compadd -- $($words[1] $words[2] --help 2>/dev/null | grep -oE -- '--[a-z][a-z-]+')
else
  _files
fi
