"""Metrics, top and doctor; and clients that misbehave."""

import contextlib
import json
import random
import re
import shlex
import socket
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from servicing import control_socket, crash, free_port, is_dropped, status_at

from helpers import open_files
from rig import KIB, MIB, make_file, make_samples, stoker_program, wait_for
from rig.programs import find_program
from stalls import unless_stalled

ODD_NAME = 'a "b"\\\n\x1b[2J\udcff'


def scrape(port, target="/metrics"):
    with socket.create_connection(("127.0.0.1", port), 20) as client:
        client.sendall(f"GET {target} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
        head, body = client.makefile("rb").read().decode().split("\r\n\r\n", 1)
    return int(head.split()[1]), body


def read_as_dataset(share, root, name):
    names = make_samples(share.disk / name, 120, KIB)
    random.Random(0).shuffle(names)
    for each in names:
        (root / name / each).read_bytes()
    wait_for(lambda: status_at(root)["datasets"], "a dataset to be seen")


def test_metrics_pass_promtool_and_agree_with_status(share, mount, stoker):
    port = free_port()
    root = mount(share.path, "--metrics", f"127.0.0.1:{port}").path
    read_as_dataset(share, root, ODD_NAME)
    wait_for(lambda: f'dataset="{root}/' in scrape(port)[1], "the dataset's name")
    opens = status_at(root)["requests"]["open"]
    for text in scrape(port)[1], stoker("status", root, "--prometheus", check=True).stdout:
        subprocess.run(
            [find_program("PROMTOOL", "promtool"), "check", "metrics"], input=text.encode(), check=True
        )
        assert f'stoker_requests_total{{mountpoint="{root}",operation="open"}} {opens}\n' in text
        assert f'dataset="{root}/a \\"b\\"\\\\\\\\x0a\\\\x1b[2J\\\\xff' in text
    assert scrape(port, "/")[0] == 404
    crash(root)
    assert f'stoker_restarts_total{{mountpoint="{root}"}} 1\n' in scrape(port)[1]


@pytest.mark.parametrize(
    ("closed", "command"),
    [
        ("top/data/train", ["chmod", "o-r"]),
        ("top", ["chmod", "711"]),
        (".", ["chmod", "750"]),
        ("top", ["chmod", "705"]),
        ("top/data", ["setfacl", "-m", "u:61001:-"]),
        ("..", ["chmod", "700"]),
    ],
)
def test_metrics_name_no_dataset_that_is_closed_to_anybody(scratch, mount, closed, command):
    port, source = free_port(), scratch / "above/source"
    source.mkdir(parents=True)
    root = mount(source, "--metrics", f"127.0.0.1:{port}").path
    read_as_dataset(SimpleNamespace(disk=source), root, "top/data")
    wait_for(lambda: f'dataset="{root}/top/data/train"' in scrape(port)[1], "the name")
    subprocess.run([*command, source / closed], check=True)
    wait_for(lambda: f"{root}/" not in scrape(port)[1], "the name to go")
    assert f'stoker_inodes{{mountpoint="{root}"}}' in scrape(port)[1]


def test_metrics_name_no_mountpoint_in_a_closed_directory(share, mount, scratch):
    port = free_port()
    (scratch / "secret").mkdir(0o700)
    root = mount(share.path, "--metrics", f"127.0.0.1:{port}", path=scratch / "secret/mnt").path
    read_as_dataset(share, root, "data")
    assert 'stoker_inodes{mountpoint=""}' in scrape(port)[1]
    assert "secret" not in scrape(port)[1]


def test_metrics_are_served_while_the_share_hangs(share, mount):
    port = free_port()
    share.set(cache_seconds=0)
    root = mount(share.path, "--metrics", f"127.0.0.1:{port}").path
    read_as_dataset(share, root, "data")
    wait_for(lambda: f'dataset="{root}/data/train"' in scrape(port)[1], "the name")
    share.set(hang="all")
    wait_for(lambda: f"{root}/data" in scrape(port)[1] and share.counters().held_calls, "a check to hang")
    assert f'dataset="{root}/data/train"' in scrape(port)[1]


def test_dataset_labels_are_bounded(share, mount, stoker):
    share.set(latency_ms=0)
    root = mount(share.path, "--no-prefetch").path
    for index in range(18):
        read_as_dataset(share, root, f"set{index}/deep{index}")
    text = stoker("status", root, "--prometheus", check=True).stdout
    assert text.count("stoker_dataset_epochs{") == min(16, len(status_at(root)["datasets"]))


def listening_at(pid):
    """The TCP addresses on which a process listens, as the kernel prints them."""
    sockets = open_files(pid)
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def test_metrics_listen_only_where_told(share, mount, stoker, scratch):
    config, port = scratch / "node.conf", free_port()
    config.write_text("")
    root = mount(share.path, "--config", config).path
    assert listening_at(status_at(root)["pid"]) == set()
    config.write_text(f"metrics = 127.0.0.1:{port}")
    stoker("reload", root, check=True)
    assert wait_for(lambda: listening_at(status_at(root)["pid"]), "the port") == {f"0100007F:{port:04X}"}

    result = stoker("mount", share.path, scratch / "second", "--metrics", f"127.0.0.1:{port}")
    assert result.returncode == 1
    assert "cannot serve metrics: Address already in use" in result.stderr
    assert not (scratch / "second").exists()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config.write_text(f"metrics = 127.0.0.1:{taken.getsockname()[1]}")
        assert "nothing was changed" in stoker("reload", root).stderr
    assert scrape(port)[0] == 200


@pytest.mark.parametrize("address", ["9633", ":9633", "127.0.0.1:0", "127.0.0.1:70000", "::1:9633"])
def test_an_address_needs_a_host_and_a_port(stoker, scratch, address):
    result = stoker("mount", scratch, scratch / "mnt", "--metrics", address)
    assert result.returncode == 2
    assert "HOST:PORT" in result.stderr


def test_bad_clients_are_dropped_and_hold_up_nobody(share, mount):
    port = free_port()
    root = mount(share.path, "--metrics", f"127.0.0.1:{port}").path
    with contextlib.ExitStack() as stack:

        def connect(to_metrics, sent):
            client = socket.create_connection(("127.0.0.1", port), 20) if to_metrics else control_socket(root)
            stack.enter_context(client).sendall(sent)
            return client

        for _ in range(80):
            connect(True, b"GET /met")
            connect(False, b"\x10\0")
        assert is_dropped(connect(True, random.Random(0).randbytes(100)))
        assert is_dropped(connect(True, b"GET /" + b"x" * 9000))
        assert is_dropped(connect(False, struct.pack("I", 1 << 31)))
        assert is_dropped(connect(False, struct.pack("I", 3) + b"\xff{["))
        assert scrape(port)[0] == 200
        assert status_at(root)["restarts"] == 0


@pytest.mark.parametrize(("columns", "rows"), [(120, 30), (30, 9)])
def test_top_in_a_terminal(share, mount, scratch, columns, rows):
    root = mount(share.path).path

    def tmux(*words):
        command = ["tmux", "-S", scratch / "tmux", "-f", "/dev/null", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout

    def screen_with(pattern):
        return wait_for(
            lambda: re.search(pattern, tmux("capture-pane", "-p"), re.S), pattern, 30, 0.05
        ).string

    top = shlex.join([str(stoker_program()), "top", str(root), "--interval", "100ms"])
    tmux("new-session", "-d", "-x", str(columns), "-y", str(rows), f"{top}; echo ended $?; read line")
    try:
        screen_with("Backlog")
        read_as_dataset(share, root, ODD_NAME)
        lines = screen_with("100% cached, epoch 1").splitlines()
        labels = ["Served", "Source", "Hit rate", "Waiting", "Cache", "Backlog", "Dataset", ""]
        assert [line[:8].strip() for line in lines[1:9]] == labels
        assert "\\x1b[2J" in lines[7] or columns < 40
        crash(root)
        screen_with("Restarts 1")
        tmux("send-keys", "q")
        assert "Backlog" not in screen_with("ended 0")
    finally:
        tmux("kill-server")


def test_top_in_a_pipe_prints_one_plain_frame(share, mount, stoker):
    text = stoker("top", mount(share.path).path, "--interval", "50ms", check=True).stdout
    assert text.count("Hit rate") == 1
    assert "\x1b" not in text


def diagnose(stoker, *flags, **options):
    result = stoker("doctor", "--json", *flags, **options)
    return result.returncode, {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def test_doctor_finds_faults_and_says_how_to_fix_them(share, stoker):
    status, checks = diagnose(stoker)
    assert status == 0
    assert {checks[name]["result"] for name in ("fuse", "kernel", "namespaces")} == {"ok"}

    without_device = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /dev; exec "$@"', "-"]
    prefix = [*without_device, "prlimit", "--nofile=100"]
    status, checks = diagnose(stoker, "--cache-dir", share.path / "cache", prefix=prefix)
    assert status == 1
    assert "modprobe fuse" in checks["fuse"]["fix"]
    assert "limits.conf" in checks["open-files"]["fix"]
    assert "not on a local disk" in checks["cache-disk"]["finding"]
    assert all(check["fix"] for check in checks.values() if check["result"] != "ok")


def test_doctor_measures_a_share_and_writes_only_when_asked(share, stoker):
    def measure(*flags):
        share.reset()
        return json.loads(stoker("doctor", share.path, "--json", *flags, check=True).stdout)["source"]

    make_samples(share.disk / "train", 5, KIB)
    make_file(share.disk / "train/shard.tar", 16 * MIB)
    share.set(latency_ms=12, bandwidth=100e6, whole_seconds=True, skew_seconds=-90)
    source = measure()
    assert share.counters().changes == 0
    with unless_stalled():
        assert share.counters().bytes_read >= 16 * MIB
    assert (source["type"], source["inodes_last"]) == ("fuse.slowshare", False)
    assert (source["tick_seconds"], source["skew_seconds"]) == (1, None)
    assert source["round_trip_seconds"] >= 0.012
    assert 0 < source["bytes_per_second"] < 110e6
    with unless_stalled():
        assert [each["option"] for each in source["suggestions"]] == [
            "--read-only",
            "--fetchers 256",
            "--writes back",
        ]

    assert -91 < measure("--write")["skew_seconds"] < -60
    assert [path.name for path in share.disk.iterdir()] == ["train"]
    share.set(skew_seconds=3600, cache_seconds=0)
    (share.path / "train/new").touch()
    assert re.search(r"warning +clock +the server's is at least 3\d+", stoker("doctor", share.path).stdout)


def test_doctor_measures_a_local_disk_and_names_a_source_that_is_missing(scratch, stoker):
    (scratch / "data").mkdir()
    source = json.loads(stoker("doctor", scratch / "data", "--write", "--json", check=True).stdout)["source"]
    with unless_stalled():
        assert (source["skew_seconds"], source["bytes_per_second"]) == (0, None)
        assert source["tick_seconds"] < 0.01
    status, checks = diagnose(stoker, scratch / "missing")
    assert (status, checks["source"]["result"]) == (1, "failure")
    assert "No such file" in checks["source"]["finding"]
    assert stoker("doctor", "--write").returncode == 2
