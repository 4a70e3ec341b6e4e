"""tools/layers.py finds each kind of fault, in a small tree that has one of each."""

import json
import subprocess

from layers import find_faults


def calling(name, other):
    return f"void {other} (void);\nvoid {name} (void) {{ {other} (); }}\n"


def circle(folder, size):
    names = [f"{folder.replace('/', '_')}_{index}" for index in range(size)]
    return {f"{folder}/{index}.c": calling(name, names[index - 1]) for index, name in enumerate(names)}


def header(functions):
    return "".join(f"char *stoker_{index} (void (*visit) (void));\n" for index in range(functions))


def test_each_kind_of_fault_is_found_and_nothing_else(tmp_path):
    files = {
        **circle("cache/source", 3),
        **circle("cache/index", 4),
        "cache/index/large.h": header(33),
        "cache/index/full.h": header(32),
        "lib/include/public.h": header(60),
        "cache/fetch/forward.c": '#include "cache/index/full.h"\n' + calling("forward", "cache_index_0"),
        "cache/model/backward.c": calling("backward", "forward"),
        "cache/chunks/sideways.c": calling("sideways", "cache_source_0"),
        "lib/base/backward.h": '#include "cache/index/full.h"\n',
        "daemon/fuse/reply.c": calling("reply", "fuse_reply_err"),
        "daemon/vfs/reply.c": calling("reply_too", "fuse_reply_err"),
        "daemon/stray/stray.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    commands = [{"file": name, "output": f"{name}.o"} for name in files if name.endswith(".c")]
    for command in commands:
        subprocess.run(
            ["cc", "-c", "-I.", command["file"], "-o", command["output"]], cwd=tmp_path, check=True
        )
    (tmp_path / "compile_commands.json").write_text(json.dumps(commands))

    assert {fault.file: fault.text.splitlines()[0] for fault in find_faults(tmp_path, tmp_path)} == {
        "cache/index/0.c": "is in a circle of 4 files: 0.c 1.c 2.c 3.c",
        "cache/index/large.h": "has 33 functions; a header may have 32",
        "cache/model/backward.c": "may not use cache/fetch/: forward",
        "cache/chunks/sideways.c": "may not use cache/source/: cache_source_0",
        "lib/base/backward.h": "may not use cache/index/: cache/index/full.h",
        "daemon/vfs/reply.c": "may not use libfuse: fuse_reply_err",
        "daemon/stray/stray.h": "is in a folder that the table of tools/layers.py lacks",
    }
