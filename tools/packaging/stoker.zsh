#compdef stoker stoker-mpi
# Completion for zsh. Commands and flags come from --help.
local flag=$words[CURRENT-1]
[[ $PREFIX == --*=* ]] && flag=${PREFIX%%=*} && compset -P 1 '*='
case $flag in
  --writes) compadd through back collective ;;
  --log-level) compadd error warning info debug ;;
  --format) compadd npy safetensors pt bigfile pyg ;;
  *)
    if ((CURRENT == 2)); then
      compadd -- $($words[1] --help 2>/dev/null | sed -nE 's/^(  |stoker-mpi )([a-z]+) .*/\2/p')
    elif [[ $PREFIX == -* ]]; then
      compadd -- $($words[1] $words[2] --help 2>/dev/null | grep -oE -- '--[a-z][a-z-]+')
      [[ $words[1] != *-mpi || $words[2] != run ]] ||
        compadd -- $(${words[1]%-mpi} run --help 2>/dev/null | grep -oE -- '--[a-z][a-z-]+')
    else
      _files
    fi
    ;;
esac
