"""The part of tools/quickstart that runs once everything is installed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.frameworks


@pytest.fixture
def quickstart(scratch):
    def run(*args):
        temporary = scratch / "tmp"
        temporary.mkdir()
        result = subprocess.run(
            [sys.executable, "-m", "demo", *args],
            cwd=Path(__file__).parents[1] / "tools",
            env={**os.environ, "TMPDIR": str(temporary)},
            capture_output=True,
            text=True,
            check=False,
        )
        assert not list(temporary.glob("rig-*")), "its mounts or files were left behind"
        return result

    return run


def test_prints_both_times_for_each_epoch(quickstart):
    result = quickstart("--images", "40", "--epochs", "2")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^ +(\d) +[\d.]+ s +[\d.]+ s +[\d.]+x$", result.stdout, re.MULTILINE) == ["1", "2"]
    assert "the same 40 images" in result.stdout


def test_runs_on_the_users_own_images(quickstart, scratch):
    from demo.pictures import make_pictures

    make_pictures(scratch / "my images", 25)
    result = quickstart(scratch / "my images", "--epochs", "1")
    assert result.returncode == 0, result.stderr
    assert "the same 25 images" in result.stdout


def test_names_a_directory_without_images(quickstart, scratch):
    (scratch / "empty").mkdir()
    result = quickstart(scratch / "empty")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"quickstart: {scratch / 'empty'}: expected a directory")
