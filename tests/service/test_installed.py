"""What `meson install` puts in place, and a source that is not mounted yet."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from servicing import run

from helpers import running
from rig import is_mounted, make_file, stoker_program


def test_units_pass_verification(prefix, scratch):
    environment = {**os.environ, "XDG_RUNTIME_DIR": str(scratch)}
    for unit in prefix.glob("lib/systemd/*/*.service"):
        result = run("systemd-analyze", "verify", "--man=no", f"--{unit.parent.name}", unit, env=environment)
        assert "stoker" not in result.stderr


def test_a_line_in_fstab(prefix, share, scratch):
    (share.disk / "file").write_text("content\n")
    (share.disk / "program").write_text("#!/bin/sh\n")
    (share.disk / "program").chmod(0o755)
    (scratch / "mnt").mkdir()
    options = "defaults,ro,user,lazytime,strictatime,nofail,_netdev,x-systemd.automount,"
    options += f'cache_dir={scratch}/cache,disable="push,model"'
    (scratch / "fstab").write_text(f"{share.path} {scratch}/mnt stoker {options} 0 0\n")
    script = f"""
        mount --bind {prefix}/sbin /sbin
        mount --fstab fstab -a
        trap 'umount mnt' EXIT
        mount --fstab fstab -a
        cat mnt/file
        mnt/program || echo $?
        {prefix}/bin/stoker status mnt | grep -o 'read-only mode'
        mount -t stoker {share.path} cache -o cache-sise=1 || echo $?
    """
    result = run("unshare", "--mount", "sh", "-ec", script, cwd=scratch)
    assert result.stdout == "content\n126\nread-only mode\n1\n"
    assert "the nearest is 'cache-size'" in result.stderr


def test_a_source_that_is_not_mounted_yet_is_refused_or_waited_for(stoker, scratch):
    bare = scratch / "bare"
    bare.mkdir()
    result = stoker("mount", bare, scratch / "mnt", "--source-mount", bare)
    assert (result.returncode, "not mounted yet" in result.stderr) == (1, True)

    (scratch / "fstab").write_text(f"server:/export {bare} nfs defaults 0 0\n")
    with_fstab = ["unshare", "--mount", "sh", "-ec", 'mount --bind fstab /etc/fstab; exec "$@"', "-"]
    assert "not mounted yet" in stoker("mount", bare, "mnt", prefix=with_fstab, cwd=scratch).stderr
    assert not is_mounted(scratch / "mnt")

    make_file(scratch / "export/data/file", 10)
    words = [stoker_program(), "run", bare / "data", "--source-mount", bare, "--wait-for-source", "1m", "--"]
    command = [*words, "sh", "-c", 'ls "$STOKER_MOUNT"']
    with running(subprocess.Popen(command, stdout=subprocess.PIPE)) as waiter:
        with pytest.raises(subprocess.TimeoutExpired):
            waiter.wait(0.3)
        run("mount", "--bind", scratch / "export", bare)
        assert waiter.stdout.read() == b"file\n"


def test_completion_offers_commands_and_their_flags(prefix):
    def offers(*words):
        script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _stoker; echo "${COMPREPLY[@]}"'
        completion = prefix / "share/bash-completion/completions/stoker"
        return run("bash", "-c", script, completion, prefix / "bin/stoker", *words).stdout.split()

    assert offers("re") == ["refresh", "reload"]
    assert offers("mount", "--cache") == ["--cache-dir", "--cache-size"]
    assert offers("mount", "--writes", "b") == ["back"]


def test_zsh_completion_offers_the_same(prefix):
    def offers(*words):
        script = """
            compadd() { print -l -- ${@:#--} }
            complete() { source $file }
            file=$1; words=(${@:2}); CURRENT=$#words; PREFIX=$words[-1]; complete
        """
        completion = prefix / "share/zsh/site-functions/_stoker"
        return set(run("zsh", "-fc", script, "-", completion, prefix / "bin/stoker", *words).stdout.split())

    assert offers("re") >= {"refresh", "reload"}
    assert offers("mount", "--cache") >= {"--cache-dir", "--cache-size"}
    assert offers("mount", "--writes", "b") == {"through", "back", "collective"}


def test_the_man_page_and_the_manual_have_every_option(stoker):
    docs = Path(__file__).parents[2] / "docs"
    page = run("python3", docs / "man/from-help.py", stoker_program()).stdout.replace("\\-", "-")
    manual = (docs / "commands.md").read_text()
    flags = [line.split()[0] for line in stoker("--help").stdout.splitlines() if line.startswith("  --")]
    assert len(flags) > 20
    assert [flag for flag in flags if flag not in page or f"`{flag}" not in manual] == []


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    top = Path(__file__).parents[2]
    broken = []
    for page in [*top.glob("*.md"), *top.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            if not target.exists() or anchor not in anchors(target):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_recipes_of_packages_name_this_version(stoker):
    version = stoker("--version").stdout.split()[-1]
    for name in "stoker.spec", "recipe.yaml":
        text = (Path(__file__).parents[2] / "tools/packaging" / name).read_text()
        assert re.findall(r"^ *[Vv]ersion: +(\S+)", text, re.MULTILINE) == [version]
