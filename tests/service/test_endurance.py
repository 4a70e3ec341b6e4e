"""A training loop through a hundred kills, and a soak, which lasts $STOKER_SOAK_SECONDS."""

import errno
import itertools
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from servicing import crash, status_at

from helpers import drop_pages, running, start_python
from rig import KIB, MIB, make_samples

SOAK_S = float(os.environ.get("STOKER_SOAK_SECONDS", "3"))
KILLS = int(os.environ.get("STOKER_KILLS", "40"))

# Trains until its input ends, or for a given number of steps, and prints how many it took.
TRAIN = """
import itertools, os, select, shutil, sys, torch
from pathlib import Path

root, steps = Path(sys.argv[1]), int(sys.argv[2])
torch.set_num_threads(1)
torch.manual_seed(0)

class Samples(torch.utils.data.Dataset):
    paths = sorted(root.glob("train/*/*"))
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, index):
        with self.paths[index].open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return torch.tensor(list(file.read()[-256:])) / 255, int(self.paths[index].parent.name[-1])

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
loader = torch.utils.data.DataLoader(Samples(), 8, shuffle=True, num_workers=1, persistent_workers=True)
print(flush=True)
with (root / "losses.log").open("a", buffering=1) as log:
    for step, (inputs, labels) in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), 1):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        print(step, loss.item(), file=log)

        place = root / f"checkpoints/{step}"
        place.mkdir(parents=True)
        torch.save(model.state_dict(), place / "model.tmp")
        (place / "model.tmp").rename(place / "model.pt")
        model.load_state_dict(torch.load(place / "model.pt"))
        if step > 2 and step % 10:
            shutil.rmtree(root / f"checkpoints/{step - 2}")
        if step == steps or (not steps and select.select([sys.stdin], [], [], 0)[0]):
            break
print(step)
"""


def tree(top):
    return {path.relative_to(top): path.is_file() and path.read_bytes() for path in top.rglob("*")}


@pytest.mark.frameworks
@pytest.mark.timeout(300)
def test_a_hundred_kills_change_no_loss_and_no_checkpoint(share, mount, stoker, scratch):
    for top in share.disk, scratch / "plain":
        make_samples(top, 100, 2 * KIB)
    root = mount(share.path, "--writes", "back").path
    pauses = random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(subprocess.Popen([sys.executable, "-c", TRAIN, root, "0"], **pipes)) as training:
        training.stdout.readline()
        for _ in range(100):
            time.sleep(pauses.uniform(0, 0.03))
            crash(root)
        training.stdin.write(b"\n")
        training.stdin.flush()
        steps = training.stdout.readline()
        assert training.wait(60) == 0
    stoker("sync", root, check=True)

    subprocess.run([sys.executable, "-c", TRAIN, scratch / "plain", steps], check=True)
    assert int(steps) >= 10
    assert status_at(root)["restarts"] == 100
    assert tree(share.disk) == tree(scratch / "plain")


def read_on(root, contents, seed, stop):
    order = random.Random(seed)
    while not stop.wait(order.uniform(0, 0.2)):
        name = order.choice(list(contents))
        assert (root / name).read_bytes() == contents[name]
        drop_pages(root / name)


def write_on(place, stop):
    """Returns what the directory should hold."""
    place.mkdir()
    expected = {Path("steps.log"): b""}
    for step in itertools.count():
        content = random.Random(f"{place.name}{step}").randbytes(300 * KIB)
        (place / "model.tmp").write_bytes(content)
        (place / "model.tmp").rename(place / f"{step}.pt")
        expected[Path(f"{step}.pt")] = content
        if step > 2 and step % 50:
            old = Path(f"{step - 3}.pt")
            assert (place / old).read_bytes() == expected.pop(old)
            (place / old).unlink()
        with (place / "steps.log").open("ab") as log:
            log.write(b"%d\n" % step)
        expected[Path("steps.log")] += b"%d\n" % step
        if stop.wait(0.3):
            break
    return expected


def footprint(status):
    """Resident MiB and descriptors, of the serving process and its supervisor together."""
    processes = [Path(f"/proc/{status[key]}") for key in ("pid", "supervisor_pid")]
    pages = sum(int((process / "statm").read_text().split()[1]) for process in processes)
    return pages * os.sysconf("SC_PAGESIZE") // MIB, sum(len(os.listdir(each / "fd")) for each in processes)


@pytest.mark.concurrent
@pytest.mark.timeout(2 * SOAK_S + 120)
def test_soak(share, mount, stoker):
    contents = {name: (share.disk / name).read_bytes() for name in make_samples(share.disk, 300, 100 * KIB)}
    root = mount(share.path, "--writes", "back", "--cache-size", "16M", "--memory", "8M", "--ttl", "5").path
    faults = itertools.cycle([{"read_errno": errno.EIO}, {"hang": "all"}, {"write_errno": errno.EIO}])
    stop, footprints = threading.Event(), []
    with ThreadPoolExecutor(40) as pool:
        readers = [pool.submit(read_on, root, contents, seed, stop) for seed in range(32)]
        writers = {name: pool.submit(write_on, root / name, stop) for name in ("rank0", "rank1")}
        try:
            end, period = time.monotonic() + SOAK_S, min(SOAK_S / 4, 10)
            while time.monotonic() < end and not any(job.done() for job in [*readers, *writers.values()]):
                time.sleep(0.8 * period)
                footprints.append(footprint(status_at(root)))
                share.set(**next(faults))
                time.sleep(0.2 * period)
                share.heal()
        finally:
            stop.set()
            share.heal()
    for reader in readers:
        reader.result()
    stoker("sync", root, check=True)
    for name, writer in writers.items():
        assert tree(share.disk / name) == writer.result()
    assert status_at(root)["restarts"] == 0

    # A short soak ends before anything has levelled off.
    if SOAK_S >= 300:
        quarter = len(footprints) // 4
        peaks = [list(map(max, zip(*footprints[at * quarter :][:quarter], strict=True))) for at in range(4)]
        print("peak MiB and descriptors in each quarter:", peaks)
        assert all(last <= 1.2 * second for second, last in zip(peaks[1], peaks[3], strict=True))


# Checks each result as it goes, until its input ends; prints how many rounds it made.
CHURN = """
import os, select, sys
os.chdir(sys.argv[1])
log = os.open("steps.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
step = 0
while step < int(sys.argv[2]) or not select.select([sys.stdin], [], [], 0)[0]:
    step += 1
    content = b"%08d" % step * 3000
    os.mkdir("new")
    with open("new/part", "xb", 0) as file:
        for at in range(0, len(content), 6000):
            file.write(content[at : at + 6000])
    os.rename("new/part", "new/model.pt")
    os.symlink("model.pt", "new/link")
    os.rename("new", str(step))
    seen = open(f"{step}/link", "rb").read()
    assert seen == content, (step, len(seen), seen.count(0), seen[:16])
    assert sorted(os.listdir(str(step))) == ["link", "model.pt"]
    os.write(log, b"%d\\n" % step)
    if step % 3 == 0:
        os.unlink(f"{step - 1}/model.pt")
        os.unlink(f"{step - 1}/link")
        os.rmdir(str(step - 1))
print(step)
"""


def test_every_kind_of_change_is_made_once_whenever_the_kill_comes(share, mount, stoker, scratch):
    share.set(latency_ms=0.2)
    root = mount(share.path, "--writes", "back").path
    pauses = random.Random(0)
    with running(start_python(CHURN, root, 0, stdin=subprocess.PIPE)) as writer:
        for _ in range(KILLS):
            time.sleep(pauses.uniform(0, 0.01))
            crash(root)
        writer.stdin.write("\n")
        writer.stdin.flush()
        rounds = writer.stdout.readline()
        assert writer.wait(60) == 0
    assert stoker("sync", root, check=True).stderr == ""

    (scratch / "plain").mkdir()
    start_python(CHURN, scratch / "plain", rounds, stdin=subprocess.DEVNULL).communicate()
    assert tree(share.disk) == tree(scratch / "plain")
