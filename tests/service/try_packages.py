"""Each package of dist/, installed away from the checkout, mounts a dataset. `tools/package check` runs this.

It is not named as a test, because building the packages takes longer than all the tests do.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import as_user
from rig.bucket import NOWHERE, S3Server, own_network

TOP = Path(__file__).parents[2]
NOBODY = 65534

pytestmark = pytest.mark.timeout(900)

# A /dev/fuse that anybody may open.
DEVICE = "mkdir dev; mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse"

MOUNT_AND_CRASH = """
stoker mount share home/mnt --cache-dir home/cache
exec 3<home/mnt/file
kill -9 $(stoker status home/mnt --json | sed 's/.*"pid": \\([0-9]*\\).*/\\1/')
cat <&3; exec 3<&-
stoker unmount home/mnt
"""

USE_PYTHON = """
import numpy, stoker
with stoker.mount("share") as root:
    print((root / "file").read_text(), end="")
store = stoker.Store("home/store")
store.persist({"x": numpy.arange(5)})
print(store.restore()["x"].sum())
"""


def only(pattern):
    (path,) = (TOP / "dist").glob(pattern)
    return path


@pytest.fixture
def away(scratch, share):
    """Runs scripts in a mount namespace: one as root, and one as a user with the checkout out of sight."""
    (share.disk / "file").write_text("content\n")
    (scratch / "home").mkdir()
    os.chown(scratch / "home", NOBODY, NOBODY)
    environment = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_"))}
    environment |= {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "USE_PYTHON": USE_PYTHON}
    environment |= dict.fromkeys(["HOME", "TMPDIR"], str(scratch / "home"))

    def run(as_root, as_nobody, *namespaces):
        script = f'{DEVICE}\n{as_root}\nmount -t tmpfs none {TOP}; exec "$@"'
        command = [
            "unshare",
            "--mount",
            *namespaces,
            "sh",
            "-ec",
            script,
            "-",
            *as_user(NOBODY),
            "sh",
            "-ec",
            as_nobody,
        ]
        result = subprocess.run(
            command, cwd=scratch, env=environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    return run


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_pip_install_without_root(away, origin):
    fetch = f"cp {only('*.whl')} ."
    if origin == "git":
        fetch = f"git clone -q --bare --no-local {TOP} home/stoker.git; chown -R {NOBODY} home"
    script = f"""
        python3 -m venv home/venv; . home/venv/bin/activate
        pip install -q {"git+file://$PWD/home/stoker.git" if origin == "git" else "./*.whl"} >&2
        {MOUNT_AND_CRASH}
        deactivate; home/venv/bin/python -c "$USE_PYTHON"
    """
    assert away(fetch, script) == ["content", "content", "10"]


def test_the_wheel_needs_only_python_and_fuse3(away, scratch):
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "--only-binary=:all:",
        "--dest",
        scratch / "home",
    ]
    version = subprocess.check_output(["/usr/bin/python3", "-V"], text=True).split()[1]
    subprocess.run([*download, "--python-version", version, only("*manylinux_2_28*.whl")], check=True)
    (scratch / "home/script").write_text(f"""
        python3 -m venv home/venv; . home/venv/bin/activate
        pip install -q --no-index --find-links home stoker >&2
        {MOUNT_AND_CRASH}
        python -c "$USE_PYTHON"
        stoker run share -- sed -n 's/^SigIgn:.*\\(....\\)$/\\1/p' /proc/self/status
    """)
    enter = f"""
        mkdir root; mount -t tmpfs none root; cp -a {os.environ["STOKER_BARE_ROOT"]}/. root
        test -z "$(find root -name 'libglib*' -o -name 'libjansson*')"
        mkdir -p root/dev root/proc root/var/tmp root{scratch}/home root{scratch}/share
        mkdir -pm 1777 root/tmp
        for place in /dev /proc {scratch}/home {scratch}/share; do mount --rbind $place root$place; done
        echo nobody:x:{NOBODY}:{NOBODY}::/:/bin/sh >root/etc/passwd; ln -s /proc/self/mounts root/etc/mtab
        chmod u+s root/bin/fusermount3
        chroot --userspec={NOBODY}:{NOBODY} root sh -ec 'cd {scratch}; . home/script'
    """
    assert away(enter, "") == ["content", "content", "10", "0000"]


def test_the_wheel_loads_beside_the_libraries_of_conda(scratch):
    subprocess.run([sys.executable, "-m", "zipfile", "-e", only("*.whl"), scratch], check=True)
    script = """
import ctypes, numpy, stoker
for name in "libglib-2.0.so.0", "libzstd.so.1", "libxxhash.so.0":
    ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
store = stoker.Store("store")
store.persist({"x": numpy.arange(5000)})
assert store.restore()["x"].sum() == 12497500
assert "stoker/lib/stoker/libstoker-glib" in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script], cwd=scratch, check=True)


@pytest.mark.parametrize("origin", ["wheel", "tarball"])
def test_stoker_mpi_is_built_beside_a_package(away, origin):
    install = "tar -C home -xf *.tar.gz; top=$(echo home/stoker-*); PATH=$PWD/$top/bin:$PATH"
    if origin == "wheel":
        install = """
            python3 -m venv home/venv; . home/venv/bin/activate; pip install -q --no-deps ./*.whl >&2
            top=$(echo home/venv/lib/*/site-packages/stoker)
        """
    script = f"""
        {install}
        stoker-build-mpi >&2
        python3 -c "import ctypes; ctypes.CDLL('$top/lib/libstoker-mpi.so.0').stoker_mpi_persist"
        stoker mount share home/mnt --cache-dir home/cache --writes collective
        trap 'stoker unmount home/mnt' EXIT
        echo saved >home/mnt/model.pt
        mpirun -n 1 stoker-mpi flush home/mnt >&2
        cat share/model.pt
    """
    prepare = f"cp {only('*.whl')} {only('*-linux-*.tar.gz')} .; chmod 777 share; ip link set lo up"
    assert away(prepare, script, "--net") == ["saved"]


def test_tarball_runs_from_anywhere_on_an_old_c_library(away, scratch):
    script = f"""
        tar -C home -xf *.tar.gz; mv home/stoker-* "home/some where"; PATH="$PWD/home/some where/bin:$PATH"
        {MOUNT_AND_CRASH}
    """
    assert away(f"cp {only('*-linux-*.tar.gz')} .", script) == ["content"]

    top = scratch / "home/some where"
    for file in top / "bin/stoker", top / "lib/libstoker.so.0", *top.glob("lib/stoker/*"):
        words = subprocess.check_output(["objdump", "-p", file], text=True).split()
        assert (
            max((int(word.split(".")[1]) for word in words if word.startswith("GLIBC_2.")), default=0) <= 28
        )
        for line in subprocess.check_output(["ldd", file], text=True).splitlines():
            is_glibc = line.split(".so")[0].strip() in {"libc", "libm", "libdl", "librt", "libpthread"}
            assert "=>" not in line or is_glibc or str(top) in line


def test_deb_installs_and_its_removal_keeps_unflushed_data(away, share):
    share.set(write_errno=28)
    install = f"""
        for place in usr etc var/lib var/log; do
            mkdir -p layers/$place/upper layers/$place/work
            layers=upperdir=layers/$place/upper,workdir=layers/$place/work
            mount -t overlay none /$place -o lowerdir=/$place,$layers
        done
        mount -t tmpfs none /run
        dpkg -i {only("*.deb")} >&2
        man -w stoker stoker-mpi stoker.conf mount.stoker >&2
        stoker-mpi --version >&2
        mkdir mnt; mount -t stoker share mnt -o writes=back,cache-dir=$PWD/cache,drain-timeout=0.5
        cat mnt/file
        echo unflushed >mnt/model.pt
        stoker unmount mnt || echo left
        python3 -m compileall -q /usr/lib/python3/dist-packages/stoker
        systemctl --root=/ enable stoker@data
        dpkg --purge stoker >&2
        test ! -e /usr/bin/stoker
        test ! -e /usr/lib/python3/dist-packages/stoker
        test ! -L /etc/systemd/system/multi-user.target.wants/stoker@data.service
        test ! -e share/model.pt
        dpkg -i {only("*.deb")} >&2
        mkdir other; mount -t stoker share other -o writes=back,cache-dir=$PWD/cache,drain-timeout=0.5
        cat other/model.pt
        stoker unmount other || true
    """
    assert away(install, MOUNT_AND_CRASH) == ["content", "left", "unflushed", "content"]


@pytest.mark.parametrize("origin", ["wheel", "tarball"])
def test_a_bucket_is_read_with_the_libcurl_and_certificates_of_the_system(away, scratch, origin):
    if origin == "wheel":
        install = f"python3 -m zipfile -e {only('*.whl')} home; chmod +x home/stoker/bin/stoker"
    else:
        install = f"tar -C home -xf {only('*-linux-*.tar.gz')}; mv home/stoker-* home/stoker"
    with own_network(), S3Server(scratch / "server", tls=True) as server:
        server.put("file", b"content")
        trust = f"mount --bind {server.certificate.path} /etc/ssl/certs/ca-certificates.crt"
        env = {name: value for name, value in (NOWHERE | server.env).items() if name != "AWS_CA_BUNDLE"}
        script = f"""
            export {" ".join(f"{name}={value}" for name, value in env.items())}
            ldd home/stoker/bin/stoker | grep -c libcurl || true
            home/stoker/bin/stoker run s3://data -- sh -c 'cat "$STOKER_MOUNT/file"'
        """
        assert away(f"{install}; {trust}", script) == ["0", "content"]
