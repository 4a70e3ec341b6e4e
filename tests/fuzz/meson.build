# fuzz-NAME.c defines LLVMFuzzerTestOneInput(), and corpus/NAME/ has its seeds. `run` fuzzes them all.
# Each name maps to what the target links.
fuzz_targets = {
  'block': libstoker,
  'delta': libstoker,
  'edge-list': libstoker,
  'input': libstoker,
  'manifest': libstoker,
  's3-reply': cache,
  'where': libstoker,
}

# An ordinary build has no libFuzzer, and only replays the seeds as a unit test.
fuzzing = '-fsanitize=fuzzer-no-link' in get_option('c_args')
fuzzers = []
foreach name, linked : fuzz_targets
  fuzzer = executable(
    'fuzz-' + name,
    ['fuzz-' + name + '.c'] + (fuzzing ? [] : ['replay.c']),
    dependencies: linked,
    link_args: fuzzing ? ['-fsanitize=fuzzer'] : [],
  )
  fuzzers += fuzzer
  if not fuzzing
    test('fuzz-' + name, fuzzer, args: meson.current_source_dir() / 'corpus' / name)
  endif
endforeach
alias_target('fuzzers', fuzzers)
