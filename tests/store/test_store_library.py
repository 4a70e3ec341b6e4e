"""libstoker as another project meets it: installed, and found through pkg-config."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from rig.programs import BUILD
from stoker import Store

TOP = Path(__file__).parents[2]
# A sanitized library links only into sanitized programs.
PLAIN_BUILD = Path(os.environ.get("STOKER_LIBRARY_DIR", BUILD / "lib")).parent


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, timeout=100, **options).stdout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    path = tmp_path_factory.mktemp("installed")
    run("meson", "install", "-C", PLAIN_BUILD, "--no-rebuild", "--tags=runtime,devel", "--destdir", path)
    return path


def test_the_manuals_example_builds_and_runs(root, tmp_path):
    (tmp_path / "example.c").write_text((TOP / "docs/examples/persist.c").read_text())
    libraries = next(root.rglob("libstoker.so")).parent
    found = {"PKG_CONFIG_LIBDIR": str(libraries / "pkgconfig"), "PKG_CONFIG_SYSROOT_DIR": str(root)}
    flags = run("pkg-config", "--cflags", "--libs", "stoker", env={**os.environ, **found}).split()
    run("cc", "-std=c99", "-Wall", "-pedantic", "-Werror", "example.c", *flags, cwd=tmp_path)
    run("c++", "-fsyntax-only", "-Wall", "-Werror", "-xc++", "-", *flags, input="#include <stoker.h>")

    assert run("./a.out", cwd=tmp_path, env={"LD_LIBRARY_PATH": str(libraries)}) == "generation 2: 0.5\n"
    assert Store(tmp_path / "ckpt").restore()["emb"][7, 0] == 0.5


def test_the_library_exports_what_its_headers_declare(root):
    headers = "".join(path.read_text() for path in root.rglob("stoker*.h") if "mpi" not in path.name)
    symbols = run("nm", "-D", "--defined-only", "--format=just-symbols", next(root.rglob("libstoker.so")))
    public = {name for name in symbols.split() if not name.startswith("stoker_python_")}
    assert public == set(re.findall(r"^STOKER_API [^(]*?(\w+) \(", headers, re.M))
