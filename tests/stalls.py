"""Checks that hold only if no process stands still at the wrong moment, as any may on a loaded machine.

What the daemon does ahead of a job, and what it gives up on, goes by pauses and timers. A test that fails in
such a check is run again from its start, twice at most. Any other failure stands at once.
"""

import contextlib

import pytest
from _pytest.runner import runtestprotocol

from rig import RigError

ATTEMPTS = 3
_MAY_HAVE_STALLED = pytest.StashKey[bool]()


class MayHaveStalled(AssertionError):
    pass


@contextlib.contextmanager
def unless_stalled(*kinds):
    """Marks a block or a test. Keep checks of bytes out of it, or make them with pytest.fail().

    Given `kinds` of exception, it marks those in place of failed assertions and waits.
    """
    kinds = kinds or (AssertionError, RigError)
    try:
        yield
    except kinds as error:
        raise MayHaveStalled(f"{type(error).__name__}: {error}") from error


def pytest_runtest_makereport(item, call):
    if call.when == "call":
        item.stash[_MAY_HAVE_STALLED] = bool(call.excinfo and call.excinfo.errisinstance(MayHaveStalled))


def pytest_runtest_protocol(item, nextitem):
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for attempt in range(1, ATTEMPTS + 1):
        item.stash[_MAY_HAVE_STALLED] = False
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        if not item.stash[_MAY_HAVE_STALLED] or reports[-1].failed:
            break
        item.user_properties.append((f"attempt {attempt}", reports[1].longrepr.reprcrash.message))
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", []):
        for name, message in report.user_properties:
            if name.startswith("attempt "):
                terminalreporter.line(f"RUN AGAIN {report.nodeid} after {name}: {message.splitlines()[0]}")
