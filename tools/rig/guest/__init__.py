"""An emulated machine with the kernel's NFS server, for what no simulation proves.

It has no network but its own loopback. It sees this machine's files, and what it writes to them is lost, but
for one directory. Its speed means nothing: count calls there, and time elsewhere.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from ..errors import RigError
from ..programs import find_program
from ..scratch import scratch_directory

HERE = Path(__file__).parent
# The rest are loaded once the host's files are in reach.
FIRST_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
DECOMPRESSORS = {".ko": "cat", ".xz": "xzcat", ".zst": "zstdcat"}
DISK_BYTES = 8 << 30


def is_inside() -> bool:
    return "STOKER_IN_GUEST" in os.environ


def _unpacked_files() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    files = Path(
        os.environ.get("STOKER_GUEST")
        or Path(os.environ.get("STOKER_DEPS") or cache / "stoker-deps", "guest")
    )
    if not (files / ".complete").exists():
        raise RigError(f"{files}: the guest's files are missing; 'tools/guest true' unpacks them")
    return files


def _make_initramfs(files: Path, release: str, directory: Path) -> Path:
    tree = directory / "initramfs"
    (tree / "modules").mkdir(parents=True)
    shutil.copy(HERE / "init", tree)
    shutil.copy(files / "bin/busybox", tree)
    ask = ["/sbin/modprobe", "--dirname", str(files), "--set-version", release, "--show-depends", "--all"]
    lines = subprocess.check_output([*ask, *FIRST_MODULES], text=True).splitlines()
    modules = dict.fromkeys(Path(line.split()[1]) for line in lines if line.startswith("insmod "))
    for rank, module in enumerate(modules):
        content = subprocess.check_output([DECOMPRESSORS[module.suffix], module])
        (tree / f"modules/{rank:02}.ko").write_bytes(content)

    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*"))).encode()
    pack = [str(files / "bin/busybox"), "cpio", "-o", "-H", "newc", "-F", str(directory / "initramfs.cpio")]
    subprocess.run(pack, input=names, cwd=tree, check=True, capture_output=True)
    return directory / "initramfs.cpio"


def _escape(path: Path) -> str:
    return str(path).replace(",", ",,")


def _disk_flags(image: Path) -> list[str]:
    with image.open("wb") as file:
        file.truncate(DISK_BYTES)
    subprocess.run(["/sbin/mkfs.ext4", "-q", "-E", "lazy_journal_init", image], check=True)
    return ["-drive", f"file={_escape(image)},if=virtio,format=raw,cache=unsafe"]


def _folder_flags(tag: str, path: Path, *, writable: bool = False) -> list[str]:
    options = f"security_model=none,multidevs=remap,readonly={'off' if writable else 'on'}"
    return ["-virtfs", f"local,mount_tag={tag},path={_escape(path)},{options}"]


def _job_script(command: Sequence[str], env: Mapping[str, str], keep: Path) -> str:
    ours = {name: value for name, value in os.environ.items() if name.startswith(("STOKER", "SLOWSHARE"))}
    variables = {
        **ours,
        "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin",
        "LANG": "C.UTF-8",
        "TMPDIR": "/local",
        "STOKER_IN_GUEST": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        **env,
    }
    words = ["env", *(f"{name}={value}" for name, value in variables.items()), *command]
    return (
        f"kept={shlex.quote(str(keep))}\ndirectory={shlex.quote(os.getcwd())}\nset -- {shlex.join(words)}\n"
    )


def run(
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    keep: Path | None = None,
    output: IO[bytes] | None = None,
    cpus: int = 1,
    timeout: float = 2400,
) -> int:
    """Boots, runs `command` in the current directory, and returns its status. Writes in `keep` are kept."""
    files = _unpacked_files()
    [kernel] = files.glob("boot/vmlinuz-*")
    with scratch_directory() as scratch:
        job = scratch / "job"
        (job / "kept").mkdir(parents=True)
        keep = (keep or job / "kept").resolve()
        shutil.copy(HERE / "boot", job)
        (job / "command").write_text(_job_script(command, env or {}, keep))
        initramfs = _make_initramfs(files, kernel.name.removeprefix("vmlinuz-"), scratch)
        emulator = [
            str(find_program("QEMU", "qemu-system-x86_64")),
            *("-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"),
            # NumPy needs SSE 4.2, and wider vectors are slower to emulate than to do without.
            *("-accel", "tcg", "-cpu", "Westmere", "-smp", str(cpus), "-m", "3G"),
            *("-kernel", str(kernel), "-initrd", str(initramfs)),
            *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0"),
            *("-serial", f"file:{scratch / 'console'}", "-serial", "stdio"),
            *_folder_flags("host", Path("/")),
            *_folder_flags("added", files),
            *_folder_flags("job", job, writable=True),
            *_folder_flags("kept", keep, writable=True),
            *_disk_flags(scratch / "server.img"),
            *_disk_flags(scratch / "local.img"),
        ]
        try:
            # Linux shares the processors out by session, and each daemon of the other tests has its own.
            subprocess.run(
                emulator,
                stdin=subprocess.DEVNULL,
                stdout=output,
                timeout=timeout,
                check=False,
                start_new_session=True,
            )
            problem = "ended early"
        except subprocess.TimeoutExpired:
            problem = f"still ran after {timeout:g} s"
        if (job / "status").exists():
            return int((job / "status").read_text())
        console = (scratch / "console").read_text(errors="replace") if (scratch / "console").exists() else ""
        raise RigError(f"the guest {problem}; its console ends with:\n{console[-4000:]}")
