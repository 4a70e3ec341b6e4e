"""Fixtures for tests on real mounts. $STOKER and $SLOWSHARE name the programs; the default is build/."""

import collections
import os
import signal
import zlib

import pytest

import stalls
from mounting import SANITIZER_REPORT, checked_mounts
from rig import Share, guest, run_stoker, scratch_directory
from rig.mounts import enter_own_namespace
from rig.watchdog import Watchdog

DEFAULT_TIMEOUT_S = 120
# These test the simulated share and the library that Python loads, which are the plain build's.
PLAIN_ONLY = ("tests/test_share", "tests/python/test_python_store.py")
# Beside ASan, GCC's UBSan writes only to standard error. It is made to abort, and ASan logs that.
SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "handle_abort=1",
    "UBSAN_OPTIONS": "halt_on_error=1:abort_on_error=1:print_stacktrace=1",
    "TSAN_OPTIONS": "second_deadlock_stack=1",
}


def pytest_configure(config):
    config.pluginmanager.register(stalls)
    # Only on request, because the namespace keeps alive whatever the machine has mounted at its start.
    if hasattr(config, "workerinput") and os.environ.get("STOKER_TEST_NAMESPACES"):
        enter_own_namespace()


def pytest_addoption(parser):
    parser.addoption(
        "--part",
        choices=["all", "sample", "sanitized", "rest"],
        default="all",
        help="sample: each test with one set of its parameters; sanitized: those of the sample that can run "
        "under the sanitizers; rest: all but those",
    )


def sample_of(items):
    """The choice goes by a test's name, so that over all tests every parameter gets its turn."""
    by_test = collections.defaultdict(list)
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    chosen = {variants[zlib.crc32(name.encode()) % len(variants)] for name, variants in by_test.items()}
    return chosen | {item for item in items if item.get_closest_marker("unsampled")}


def can_be_sanitized(item):
    marks = {mark.name for mark in item.iter_markers()}
    return not marks & {"frameworks", "exhaustive"} and not item.nodeid.startswith(PLAIN_ONLY)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test runs either in the guest or outside it."""
    here = [item for item in items if bool(item.get_closest_marker("guest")) == guest.is_inside()]
    sample = sample_of(here)
    sanitized = set(filter(can_be_sanitized, sample))
    parts = {"all": set(here), "sample": sample, "sanitized": sanitized, "rest": set(here) - sanitized}
    chosen = parts[config.getoption("--part")]
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@pytest.fixture(scope="session")
def watchdog():
    dog = Watchdog()
    yield dog
    dog.close()


@pytest.fixture
def scratch():
    """A directory on disk that other users may enter. Whatever is mounted in it goes with it."""
    with scratch_directory() as path:
        yield path


@pytest.fixture(autouse=True)
def time_limit(request, watchdog, scratch, tmp_path):
    marker = request.node.get_closest_marker("timeout")
    seconds = marker.args[0] if marker else DEFAULT_TIMEOUT_S

    def fail(number, frame):
        pytest.fail(f"still running after {seconds} s")

    previous = signal.signal(signal.SIGALRM, fail)
    with watchdog.guard([scratch, tmp_path], seconds):
        yield
    signal.signal(signal.SIGALRM, previous)


@pytest.fixture(autouse=True)
def sanitizer_logs(time_limit, monkeypatch):
    """Collects reports in files, because a daemon in the background has no standard error."""
    with scratch_directory() as logs:
        logs.chmod(0o1777)
        monkeypatch.setenv("G_SLICE", "always-malloc")  # or GLib hides its blocks from the sanitizers
        for variable, options in SANITIZER_OPTIONS.items():
            monkeypatch.setenv(variable, f"{options}:{os.environ.get(variable, '')}:log_path={logs}/report")
        yield
        reports = "".join(log.read_text(errors="replace") for log in logs.iterdir())
    if SANITIZER_REPORT.search(reports):
        pytest.fail(reports, pytrace=False)


@pytest.fixture
def share(scratch):
    """An empty slow share: write to `share.disk`, read from `share.path`."""
    with Share(scratch) as started:
        yield started


@pytest.fixture
def mount(scratch, share):
    """Starts foreground mounts, each with a new mountpoint and cache directory unless told otherwise.

    `cache=None` passes no --cache-dir. The test fails unless each daemon ends cleanly or by its kill().
    """
    with checked_mounts(scratch) as start:
        yield start
        if share.process.poll() is None:
            share.heal()


@pytest.fixture
def stoker(scratch, monkeypatch):
    """Runs the command and returns its CompletedProcess. Default cache directories land in `scratch`."""
    temporary = scratch / "tmp"
    temporary.mkdir()
    temporary.chmod(0o1777)
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.delenv("SLURM_TMPDIR", raising=False)

    def run(*args, **options):
        result = run_stoker(*args, **options)
        assert not SANITIZER_REPORT.search(result.stderr), result.stderr
        return result

    return run


def pytest_assertrepr_compare(op, left, right):
    """A diff of megabytes would take minutes, and say less."""
    if op != "==" or not isinstance(left, bytes) or not isinstance(right, bytes):
        return None
    differing = [at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b]
    where = (
        f"{len(differing)} differ, from {differing[0]} to {differing[-1]}" if differing else "one is a prefix"
    )
    return [f"{len(left)} bytes == {len(right)} bytes; {where}"]


@pytest.fixture
def patient_peers(monkeypatch):
    """On a loaded machine a node can seem silent, and the others would read its part from the share again."""
    monkeypatch.setenv("STOKER_PATIENT_PEERS", "60")
