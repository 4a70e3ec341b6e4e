# shellcheck shell=bash
# Completion for bash. Commands and flags come from --help.
_stoker() {
  local word=${COMP_WORDS[COMP_CWORD]} program=${COMP_WORDS[0]} choices=
  case ${COMP_WORDS[COMP_CWORD - 1]} in
    --writes) choices='through back collective' ;;
    --log-level) choices='error warning info debug' ;;
    --format) choices='npy safetensors pt bigfile pyg' ;;
    *)
      if ((COMP_CWORD == 1)); then
        choices=$("$program" --help 2>/dev/null | sed -nE 's/^(  |stoker-mpi )([a-z]+) .*/\2/p')
      elif [[ $word == -* ]]; then
        # `stoker-mpi run` takes the options of `stoker run` too.
        choices=$({
          "$program" "${COMP_WORDS[1]}" --help
          [[ $program != *-mpi || ${COMP_WORDS[1]} != run ]] || "${program%-mpi}" run --help
        } 2>/dev/null | grep -oE -- '--[a-z][a-z-]+' | sort -u)
      fi
      ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _stoker stoker stoker-mpi
