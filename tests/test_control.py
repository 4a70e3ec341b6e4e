"""inspect, warm, evict and plan, and the path lists that they take."""

import json
import os
import pty
import subprocess

import pytest

from helpers import await_cached
from rig import KIB, MIB, make_file, stoker_program, wait_for
from stalls import unless_stalled

NAMES = ["train/a.jpg", "train/b c.jpg", "train/é.jpg"]

LISTS = {
    "plain": "\n".join(NAMES).encode(),
    "crlf-bom": "\r\n".join([*NAMES, ""]).encode("utf-8-sig"),
    "utf-16": "\r\n".join(NAMES).encode("utf-16"),
    "blank-lines": ("\n" + "\n \n\n".join(NAMES)).encode(),
    "nul": "".join(f"./{name}\0" for name in NAMES).encode(),
    "quoted": "".join(f' "{name}" \n' for name in NAMES).encode(),
    "comment": "\n".join(["# the first epoch", *NAMES]).encode(),
}


@pytest.fixture
def ask(stoker):
    return lambda *words, **options: json.loads(stoker(*words, "--json", check=True, **options).stdout)


@pytest.fixture
def daemon(share, mount):
    for name in [*NAMES, "train/unlisted.jpg"]:
        make_file(share.disk / name, 100 * KIB)
    return mount(share.path)


def test_inspect_describes_and_fetches_nothing(share, daemon, ask, stoker):
    (daemon.path / NAMES[0]).read_bytes()
    await_cached(daemon.path / NAMES[0])
    facts = ask("inspect", daemon.path / "train")
    assert (facts["class"], facts["files"], facts["cached_fraction"]) == ("dataset", 4, 0.25)
    assert "100.0 KiB of 400.0 KiB (25%)" in stoker("inspect", daemon.path / "train").stdout
    assert set(share.paths_read()) == {NAMES[0]}


def test_warm_then_evict(share, daemon, ask):
    assert ask("warm", daemon.path / "train")["cached_bytes"] == 400 * KIB
    share.reset()
    (daemon.path / NAMES[0]).read_bytes()
    assert share.paths_read() == {}
    assert ask("evict", daemon.path / NAMES[0])["evicted_bytes"] == 100 * KIB
    for name in NAMES:
        assert (daemon.path / name).read_bytes() == (share.disk / name).read_bytes()
    assert set(share.paths_read()) == {NAMES[0]}


def test_a_pin_outlasts_a_restart_and_a_full_cache(share, mount, ask):
    for name in "pinned.tar", "a.tar", "b.tar", "c.tar":
        make_file(share.disk / name, 12 * MIB)
    first = mount(share.path, "--cache-size", "32M")
    ask("warm", "--pin", first.path / "pinned.tar")
    first.stop()
    second = mount(share.path, "--cache-size", "32M", cache=first.cache)
    for name in "a.tar", "b.tar", "c.tar":
        assert ask("warm", second.path / name)["cached_bytes"] == 12 * MIB
    facts = ask("inspect", second.path / "pinned.tar")
    assert facts["cached_bytes"] == facts["pinned_bytes"] == 12 * MIB
    ask("evict", second.path / "pinned.tar")
    assert second.status()["pinned_bytes"] == 0


@pytest.mark.parametrize("flags", [[], ["--pin"]], ids=["warm", "pin"])
def test_more_than_fits_is_refused_unless_partial(share, mount, stoker, ask, flags):
    make_file(share.disk / "all.tar", 48 * MIB)
    daemon = mount(share.path, "--cache-size", "32M")
    result = stoker("warm", *flags, daemon.path)
    assert result.returncode == 1
    assert "48.0 MiB does not fit" in result.stderr
    assert share.paths_read() == {}
    assert 16 * MIB < ask("warm", *flags, "--partial", daemon.path)["cached_bytes"] <= 32 * MIB
    assert share.counters().bytes_read <= 32 * MIB


def test_progress_shows_on_a_terminal_only(share, daemon, stoker):
    share.set(latency_ms=150)
    piped = stoker("warm", daemon.path / NAMES[0])
    assert (piped.returncode, piped.stdout, piped.stderr) == (0, "", "")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as output:
        subprocess.run([stoker_program(), "warm", daemon.path / NAMES[1]], stderr=output, check=True)
        os.set_blocking(screen, False)
        with unless_stalled():
            assert b"of 100.0 KiB" in wait_for(lambda: shown.read(4096), "the progress bar", 5)


@pytest.mark.parametrize("form", LISTS)
def test_lists_as_people_make_them(share, daemon, scratch, ask, form):
    (scratch / "list").write_bytes(LISTS[form])
    assert ask("warm", daemon.path, "--from", scratch / "list")["files"] == 3
    assert set(share.paths_read()) == set(NAMES)


def test_an_empty_list_warms_nothing(daemon, ask):
    answer = ask("warm", daemon.path, "--from", "-", input="")
    assert answer == {"files": 0, "bytes": 0, "cached_bytes": 0, "failures": []}


def test_a_list_may_mix_mount_source_and_relative_paths(share, daemon, ask):
    lines = f"{daemon.path / NAMES[0]}\n{share.path / NAMES[1]}\n{os.path.basename(NAMES[2])}\n"
    ask("warm", "--from", "-", input=lines, cwd=daemon.path / "train")
    assert set(share.paths_read()) == set(NAMES)


@pytest.mark.parametrize("command", [["warm", "--from", "-"], ["plan"]], ids=["warm", "plan"])
def test_a_missing_path_is_named_and_the_rest_go_on(share, daemon, scratch, stoker, command):
    result = stoker(*command, daemon.path, input="\n".join(["train/gone.jpg", f"{scratch}/stray", *NAMES]))
    assert result.returncode == 1
    assert "train/gone.jpg: No such file" in result.stderr
    assert "stray: not on a Stoker mount" in result.stderr
    wait_for(lambda: set(share.paths_read()) == set(NAMES), "the other files")


def test_plans_merge_and_stay_just_ahead_of_their_readers(share, mount, ask):
    names = [make_file(share.disk / f"{index * 37 % 200}.jpg", 256 * KIB).name for index in range(200)]
    orders = names[:100], names[100:]
    daemon = mount(share.path, "--cache-size", "32M")
    for order in orders:
        assert ask("plan", daemon.path, input="\n".join(order))["files"] == 100
    assert daemon.status()["plans"] == 2
    assert not {order[-1] for order in orders} & set(share.paths_read())
    for pair in zip(*orders, strict=True):
        for name in pair:
            wait_for(lambda name=name: name in share.paths_read(), f"the prefetch of {name}", interval=0.001)
            assert (daemon.path / name).read_bytes() == (share.disk / name).read_bytes()
    # A prefetch that is slow to start may come after its file has been read and evicted.
    with unless_stalled():
        assert share.counters().bytes_read <= 204 * 256 * KIB


def test_json_lists_every_path_that_failed(daemon, scratch, stoker):
    paths = {str(scratch / "stray"), str(daemon.path / "gone")}
    answer = json.loads(stoker("warm", *paths, "--json").stdout)
    assert {failure["path"] for failure in answer["failures"]} == paths


def test_an_unflushed_file_is_not_just_called_missing(share, mount, stoker, ask):
    path = mount(share.path, "--writes", "collective").path / "model.pt"
    path.write_text("weights")
    result = stoker("inspect", path)
    stoker("sync", path.parent, "--force", check=True)
    assert "needs `stoker sync`" in result.stderr
    assert ask("inspect", path)["bytes"] == 7
