"""What is checked and loaded ahead of a process: by its user's history, or as it enters a Python package."""

import compileall
import subprocess
import time

import pytest

from helpers import as_user, running, start_python
from rig import KIB, MIB, make_file, run_stoker, wait_for

SITE = "env/lib/python3.12/site-packages"
MODULES = 25  # with their bytecode, fewer than history looks ahead at first
# Imports one module, waits for a line, and then imports the rest.
IMPORT = """
import sys
sys.dont_write_bytecode = True
sys.path.insert(0, sys.argv[1])
import pkg.m0
print(flush=True)
input()
print(sum(__import__(f"pkg.m{i}", fromlist="value").value for i in range(int(sys.argv[2]))))
"""


def install(disk, packages=("pkg", "unused")):
    for package in packages:
        (disk / SITE / package).mkdir(parents=True)
        (disk / SITE / package / "__init__.py").touch()
        make_file(disk / SITE / package / "data.bin", 10 * KIB)
        for number in range(MODULES):
            (disk / SITE / package / f"m{number}.py").write_text(f"value = {number}\n")
    compileall.compile_dir(disk / SITE, quiet=1)


def importer(root):
    return running(start_python(IMPORT, root / SITE, MODULES, stdin=subprocess.PIPE))


def await_silence(share):
    def is_silent():
        before = share.counters()
        time.sleep(0.3)
        return share.counters() == before

    wait_for(is_silent, "prefetch to end")


def finish_without_the_share(share, process):
    assert process.stdout.readline() == "\n"
    await_silence(share)
    share.set(hang="all", only=f"{SITE}/pkg/*")
    assert process.communicate("\n", timeout=30)[0] == f"{sum(range(MODULES))}\n"
    share.heal()


def test_a_package_is_fetched_as_it_is_entered_and_then_checked_by_history(share, mount):
    install(share.disk)
    daemon = mount(share.path, "--ttl", "1h")
    with importer(daemon.path) as process:
        finish_without_the_share(share, process)
    assert len(share.paths_read()) == MODULES + 1
    assert all("/pkg/__pycache__/" in path for path in share.paths_read())

    for remounts in (False, True):
        if remounts:
            assert daemon.stop() == 0
            daemon = mount(share.path, "--ttl", "1h", cache=daemon.cache)
            subprocess.run(["ls", daemon.path / SITE], check=True)
            await_silence(share)
        share.reset()
        with importer(daemon.path) as process:
            finish_without_the_share(share, process)
        assert share.paths_read() == {}


def test_a_walk_of_an_environment_fetches_nothing(share, mount):
    install(share.disk)
    subprocess.run(["du", mount(share.path).path], check=True, capture_output=True)
    await_silence(share)
    assert share.paths_read() == {}


@pytest.mark.parametrize("uid", [1001, 1002], ids=["same user", "another user"])
def test_history_loads_the_ranges_that_its_own_user_read(share, mount, uid):
    names = [f"{letter}.yaml" for letter in "hcafbged"]
    for name in names:
        make_file(share.disk / name, 10)
    make_file(share.disk / "table", 20 * MIB)
    daemon = mount(share.path, "--allow-other")
    script = (
        "my $skip = shift; for (@ARGV) { open my $f, '<', $_ or die; sysseek $f, /table/ ? $skip : 0, 0;"
        "sysread $f, my $b, 10 or die } $| = 1; print qq(\\n); <STDIN>"
    )

    def reader(user, *files):
        command = [*as_user(user), "perl", "-e", script, str(7 * MIB), *(daemon.path / f for f in files)]
        return running(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    with reader(1001, *names, "table") as process:
        process.stdout.readline()
    await_silence(share)
    needed = share.paths_read()["table"]
    run_stoker("evict", daemon.path, check=True)
    share.reset()
    with reader(uid, *names[:6]) as process:
        process.stdout.readline()
        await_silence(share)
    read = share.paths_read()
    assert set(read) == ({*names, "table"} if uid == 1001 else set(names[:6]))
    assert read.get("table", 0) <= needed < MIB
