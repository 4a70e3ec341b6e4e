"""Config files as people write them."""

import json

import pytest

from rig import MIB, is_mounted, make_file

FORMS = {
    "plain": b"memory = 24M\nread-only = yes\n",
    "crlf-bom": "memory = 24M\r\nread-only\r\n".encode("utf-8-sig"),
    "utf-16": "memory = 24M\r\nread-only\r\n".encode("utf-16"),
    "quotes": b"memory = \"24 MiB\"\nread_only = 'true'",
    "no-break-spaces": "memory\xa0=\xa024M\xa0\nread-only".encode(),
    "comments": b"# A node\n\n; of ours\n  memory: 24M  # enough\n--read-only\n",
}


@pytest.fixture
def config(scratch):
    return scratch / "stoker.conf"


@pytest.mark.parametrize("form", FORMS)
def test_forms(share, mount, config, form):
    config.write_bytes(FORMS[form])
    status = mount(share.path, "--config", config).status()
    assert (status["memory_limit_bytes"], status["mode"]) == (24 * MIB, "read-only")


def test_flags_win_wherever_they_stand(share, mount, config):
    config.write_bytes(FORMS["plain"])
    status = mount(share.path, "--memory", "16M", "--config", config, "--read-only=no").status()
    assert (status["memory_limit_bytes"], status["mode"]) == (16 * MIB, "default")


def test_class_rules(share, mount, stoker, config):
    classes = {"a.w": "model", "my runs/#1.jpg": "log", "flag.w": "tensor", "b.jpg": "dataset"}
    for name in classes:
        make_file(share.disk / name, 100)
    config.write_text('class = model:*.w\nclass = log:"my runs/#*"  # still written\n')
    daemon = mount(share.path, "--config", config, "--class", "tensor:flag.*")
    for name, expected in classes.items():
        assert json.loads(stoker("inspect", daemon.path / name, "--json").stdout)["class"] == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cache-sise = 1G", "the nearest is 'cache-size'"),
        ("cache dir = /local", "the nearest is 'cache-dir'"),
        ('cache-dir = "my cache', "a quote is not closed"),
        ("cache-dir = $SLURM_TMPDIR/cache", "variables are not expanded"),
        ("memory = lots", "'lots' is not a size"),
        ("ttl", "needs a duration"),
        ("read-only = maybe", "yes or no"),
        ("class = picture:*.jpg", "CLASS:GLOB"),
        ("config = other.conf", "cannot name another"),
    ],
)
def test_a_bad_line_is_named(share, scratch, stoker, config, line, cause):
    config.write_text(f"# A node\r\n\r\n{line}\r\n")
    (scratch / "mount").mkdir()
    result = stoker("mount", share.path, scratch / "mount", "--config", config, cwd=scratch)
    assert result.returncode == 2
    assert f"{config}:3: " in result.stderr
    assert cause in result.stderr
    assert not is_mounted(scratch / "mount")


def test_a_missing_file_is_named(share, scratch, stoker, config):
    result = stoker("mount", share.path, scratch / "mount", "--config", config)
    assert result.returncode != 0
    assert f"{config}: cannot read" in result.stderr


def test_a_tilde_is_the_home_directory(share, scratch, stoker, config, monkeypatch):
    monkeypatch.setenv("HOME", str(scratch))
    config.write_text("cache-dir = ~/of-file ; a comment\n")
    for flag, name in ("--cache-dir=~/of-flag", "of-flag"), (f"--config=~/{config.name}", "of-file"):
        stoker("run", share.path, flag, "--", "true", cwd=scratch, check=True)
        assert (scratch / name / "stoker-cache").is_dir()


def test_a_flag_is_not_taken_for_a_missing_value(share, scratch, stoker):
    result = stoker("run", share.path, "--cache-dir", "--read-only", "--", "true", cwd=scratch)
    assert (result.returncode, result.stderr) == (2, "stoker: --cache-dir: needs a path\n")
