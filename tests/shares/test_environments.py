"""Whatever another node does to an installed environment shows in the very next process."""

import os
import shutil
import subprocess
import time

import pytest

from helpers import await_cached, overwrite
from rig import make_file, replace_file

pytestmark = pytest.mark.sources("plain", "simulated", "coarse", "nfs4")
SITE = "env/lib/python3.12/site-packages"
LOOK = """
    cd "$1" || exit
    cat env/bin/tool env/lib64/libz.so env/lib64/python3.12/site-packages/pkg/mod.py
    for name in pkg pkg/extra.py other; do test -e "$2/$name" && echo "has $name"; done
    stat -c %s "$2/pkg/mod.py"
    ls "$2" "$2/pkg"
"""


def look(root):
    """Each of these commands is a new process."""
    return subprocess.run(
        ["sh", "-c", LOOK, "sh", root, SITE], capture_output=True, text=True, check=False
    ).stdout


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")


def install(top, marker):
    """Conda and uv link a package's files to their own caches."""
    write(top / "env" / marker, "")
    write(top / "env/bin/tool-1", "tool 1")
    write(top / "env/lib/libz.so", "library 1")
    write(top / "pkgs/mod.py", "module 1")
    (top / SITE / "pkg").mkdir(parents=True)
    os.link(top / "pkgs/mod.py", top / SITE / "pkg/mod.py")
    (top / "env/bin/tool").symlink_to("tool-1")
    (top / "env/lib64").symlink_to("lib")


def upgrade_as_pip_does(top):
    (top / SITE / "pkg").rename(top / SITE / "~kg")
    write(top / SITE / "pkg/mod.py", "module 3, upgraded")


def relink(top):
    write(top / "env/bin/tool-2", "tool 2")
    (top / "env/bin/new").symlink_to("tool-2")
    (top / "env/bin/new").rename(top / "env/bin/tool")


CHANGES = [
    lambda top: overwrite(top / SITE / "pkg/mod.py", b"module 2"),
    lambda top: write(top / SITE / "pkg/extra.py", ""),
    lambda top: replace_file(top / "env/lib/libz.so", b"library 2\n"),
    lambda top: write(top / SITE / "other/__init__.py", ""),
    upgrade_as_pip_does,
    lambda top: shutil.rmtree(top / SITE / "~kg"),
    relink,
    lambda top: shutil.rmtree(top / SITE / "pkg"),
]


def test_a_change_shows_in_the_next_process(source, mount):
    install(source.disk, "pyvenv.cfg" if source.kind in ("plain", "nfs4") else "conda-meta/history")
    root = mount(source.a, "--ttl", "1h").path
    before = look(root)
    assert before == look(source.disk)
    for number, change in enumerate(CHANGES):
        change(source.b)
        expected = look(source.disk)
        assert look(root) == expected != before, f"change {number}"
        before = expected


@pytest.mark.sources("plain", "simulated", "nfs4")
def test_an_open_file_outlasts_its_upgrade(source, mount):
    content = make_file(source.disk / SITE / "pkg/data.bin", 300_000).read_bytes()
    path = mount(source.a, "--ttl", "1h").path / SITE / "pkg/data.bin"
    assert path.read_bytes() == content
    await_cached(path)
    with path.open("rb", buffering=0) as file:
        replace_file(source.b / SITE / "pkg/data.bin", b"new")
        assert subprocess.check_output(["cat", path]) == b"new"
        time.sleep(0.1)  # until the kernel asks for its attributes again
        assert os.fstat(file.fileno()).st_size == len(content)
        assert file.read() == content
