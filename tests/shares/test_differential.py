"""Two nodes take turns at random operations, on bare mounts and then through Stoker.

Every answer must be one that the share could have given; histories.py says which those are. The run on bare
mounts proves that, and tells how this share words its refusals.
"""

import contextlib
import itertools
import os
import random
import stat
import time
import warnings

import operations as do
import pytest
from histories import Author, Planner, list_tree
from operations import Refusal, outcome_of
from sources import NFS, TICK_S, open_source

from rig import Daemon, forget_inodes, guest, run_stoker

SEEDS = int(os.environ.get("STOKER_TEST_SEEDS", "1" if guest.is_inside() else "2"))
FIRST_SEED = int(os.environ.get("STOKER_TEST_FIRST_SEED", "0"))
STEPS = 120
SHRINKING_S = int(os.environ.get("STOKER_TEST_SHRINKING_SECONDS", "30"))
# The others give no close-to-open while they cache, so nothing could be demanded of them then.
CACHED = ("plain", "simulated", "coarse", *NFS)
WHOLE_SECONDS = ("coarse", "bucket", "sshfs")

pytestmark = [pytest.mark.timeout(120 + 60 * SEEDS), pytest.mark.unsampled]


def operations_of(kind):
    lacking = {
        "plain": (),
        "sshfs": do.LOCKS,
        # rclone loses track of names when a directory changes its parent, and merges one into another.
        "rclone": (*do.LOCKS, do.move_directory, do.link, do.symlink, do.overwrite, do.append, do.truncate),
    }.get(kind, () if kind in NFS else (do.read_under_lock,))
    return [op for op in (*do.OBSERVATIONS, *do.WRITES, *do.NAME_CHANGES, *do.LOCKS) if op not in lacking]


def expire(client, root, paths):
    """Has a bare client check these names on the server at their next use, and no file's attributes."""
    if isinstance(client, Daemon):
        # FUSE looks up the name of a new link afresh, and only then refuses to link a directory.
        for path in paths:
            assert isinstance(outcome_of(os.link, root, root / path), Refusal)
    else:
        parents = {
            parent for path in paths for parent in (root / path).parents if parent.is_relative_to(root)
        }
        for parent in sorted(parents):
            with contextlib.suppress(FileNotFoundError):
                os.close(os.open(parent, os.O_RDONLY))
        # To create a file, NFSv3 in Linux 6.1 trusts a cached absence even then.
        for path in paths:
            os.path.lexists(root / path)


def contents(root):
    def describe(path, mode):
        return (
            "directory"
            if stat.S_ISDIR(mode)
            else (do.readlink if stat.S_ISLNK(mode) else do.read)(root, None, path)
        )

    return {path: describe(path, found.st_mode) for path, found in list_tree(root).items()}


def differences(expected, found):
    paths = sorted(path for path in expected.keys() | found.keys() if expected.get(path) != found.get(path))
    return "; ".join(f"{path} is {found.get(path)}, not {expected.get(path)}" for path in paths)


class Mismatch(Exception):
    def __init__(self, steps_done, text):
        super().__init__(text)
        self.steps_done = steps_done


class Run:
    """One playing of a plan, in a new directory of the source, through the nodes' `mounts`."""

    numbers = itertools.count()

    def __init__(self, source, mounts, seed):
        self.source, self.mounts = source, mounts
        self.random = random.Random(seed)
        self.client_caches = bool(source.clients) and source.kind in CACHED
        self.name = f"run{next(self.numbers)}"
        self.roots = [path / self.name for path in mounts]
        (source.disk / self.name).mkdir()
        (source.disk / self.name).chmod(0o777)
        time.sleep(TICK_S)
        for client in source.clients:
            expire(client, client.path, [self.name])

    def before_step(self, step):
        pass

    def take(self, expected):
        return expected.step.run(self.roots)

    def end_turn(self, node):
        """Returns what is wrong, if anything."""
        time.sleep(TICK_S)

    def play(self, planner, bare_answers=None):
        answers, node = [], 0
        for number, expected in enumerate(planner.plan):
            if expected.step.node != node and (problem := self.end_turn(node)):
                raise Mismatch(number, problem)
            node = expected.step.node
            self.before_step(expected.step)
            if self.source.clients:
                for whose, paths in expected.expiring.items():
                    client = self.source.clients[whose]
                    expire(client, client.path / self.name, paths)
            answers.append(answer := self.take(expected))
            if not self._accepts(expected, answer, answer if bare_answers is None else bare_answers[number]):
                raise Mismatch(number + 1, f"the last step gave {answer}, not {expected.answer}")

        problem = self.end_turn(node) or differences(
            contents(planner.root), contents(self.source.disk / self.name)
        )
        if problem:
            raise Mismatch(len(answers), f"on the server: {problem}")
        return answers

    def _accepts(self, expected, answer, bare_answer):
        if answer == expected.answer:
            return True
        if isinstance(expected.answer, Refusal) and isinstance(answer, Refusal):
            return answer == bare_answer
        return self.client_caches and isinstance(answer, int) and answer in expected.stale_answers


class RunThrough(Run):
    def before_step(self, step):
        # A version from the current second proves nothing, so without pauses little would be cached.
        if self.source.kind in WHOLE_SECONDS and step.pauses:
            time.sleep(1.1)

    def take(self, expected):
        """Where the client keeps names for longer, the mount may show one for a second after it went."""
        if self.client_caches and expected.meets_twin:
            time.sleep(1.1)  # or the kernel finds one file under both names, and does nothing
        answer = super().take(expected)
        if expected.step.operation in (do.stat, do.readlink):
            may_lag = answer == "EINVAL" or not isinstance(answer, Refusal)
        else:  # the kernel checks a link or rename against the names that it has
            may_lag = len(expected.step.paths) == 2 and answer in ("EEXIST", "EINVAL", "ENOTEMPTY")
            may_lag &= expected.answer == "ENOENT"
        if self.client_caches and may_lag and not self._accepts(expected, answer, None):
            time.sleep(1.1)
            return super().take(expected)
        return answer


class RunBack(RunThrough):
    """The first node writes back. Its kernel forgets inodes at random, and its turn ends with a sync."""

    def before_step(self, step):
        if self.random.random() < 0.15:
            forget_inodes(self.mounts[0])

    def _accepts(self, expected, answer, bare_answer):
        """A rewrite lands as a new file, and the other node's client may keep the old one under that name."""
        may_lag = self.client_caches and expected.step.node == 1 and isinstance(answer, int)
        if may_lag and answer in expected.replaced_answers:
            return True
        return super()._accepts(expected, answer, bare_answer)

    def looks(self):
        def look(found):
            facts = {"mode": stat.filemode(found.st_mode), "owner": found.st_uid, "inode": found.st_ino}
            if not stat.S_ISDIR(found.st_mode):
                return facts | {"mtime": found.st_mtime_ns, "ctime": found.st_ctime_ns}
            # A directory is made on the share itself, and some of those renumber it when they like.
            return facts if self.source.kind in CACHED else facts | {"inode": None}

        tree = list_tree(self.roots[0])
        return {f"{key} of {path}": value for path in tree for key, value in look(tree[path]).items()}

    def end_turn(self, node):
        if node != 0:
            return super().end_turn(node)
        # Looking refreshes what the kernel keeps, which could hide other faults.
        before = self.looks() if self.random.random() < 0.5 else None
        result = run_stoker("sync", self.mounts[0])
        if result.returncode != 0:
            return f"the sync after the last step failed: {result.stderr}"
        super().end_turn(node)
        if before is None:
            return None
        forget_inodes(self.mounts[0])
        changed = differences(before, self.looks())
        return changed and f"the sync after the last step shows: {changed}"


class Trial:
    """Compares the bare `source` with `mounts` of it."""

    def __init__(self, source, scratch, mounts, run_class):
        self.source, self.scratch, self.mounts, self.run_class = source, scratch, mounts, run_class

    @contextlib.contextmanager
    def _planner(self):
        root = self.scratch / f"model{next(Run.numbers)}"
        root.mkdir()
        kind = self.source.kind
        with contextlib.closing(Planner(root, recovers=kind in CACHED, is_nfs=kind in NFS)) as planner:
            yield planner

    def _play_bare(self, planner, seed):
        """A bare NFSv3 client has been seen to give old bytes once. A fault in the plan shows every time."""
        bare = [self.source.a, self.source.b]
        try:
            return Run(self.source, bare, seed).play(planner)
        except Mismatch as mismatch:
            warnings.warn(f"a bare {self.source.kind} client erred: {mismatch}", stacklevel=1)
            return Run(self.source, bare, seed).play(planner)

    def _compare(self, planner, seed):
        """Returns the Mismatch, if there is one."""
        try:
            answers = self._play_bare(planner, seed)
        except Mismatch as mismatch:
            return Mismatch(mismatch.steps_done, f"WITHOUT Stoker, {mismatch}")
        try:
            self.run_class(self.source, self.mounts, seed).play(planner, answers)
        except Mismatch as mismatch:
            return mismatch
        return None

    def _shrink(self, steps, mismatch, seed):
        """Leaves out ever smaller runs of steps, for as long as the rest still fails."""
        deadline = time.monotonic() + SHRINKING_S
        steps = steps[: mismatch.steps_done]
        width = len(steps)
        while width > 1:
            width = (width + 1) // 2
            start = 0
            while start < len(steps) and time.monotonic() < deadline:
                fewer = steps[:start] + steps[start + width :]
                with self._planner() as planner:
                    for step in fewer:
                        planner.add(step)
                    found = self._compare(planner, seed)
                if found:
                    steps, mismatch = fewer[: found.steps_done], found
                else:
                    start += width
        return steps, mismatch

    def check(self, operations):
        for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
            with self._planner() as planner:
                Author(f"{self.source.kind} {seed}", planner).write(STEPS, operations)
                mismatch = self._compare(planner, seed)
            if mismatch:
                steps, last = self._shrink([expected.step for expected in planner.plan], mismatch, seed)
                lines = [f"STOKER_TEST_FIRST_SEED={seed}, after {mismatch.steps_done} steps: {mismatch}"]
                lines += ["The shortest history found:", *(f"  {step}" for step in steps), str(last)]
                pytest.fail("\n".join(lines), pytrace=False)


@pytest.fixture
def source(request, scratch):
    with open_source(request.param, scratch, cached=request.param in CACHED) as opened:
        yield opened


def test_default_mounts_answer_as_the_share_does(source, mount, scratch):
    mounts = [mount(source.a).path, mount(source.b).path]
    Trial(source, scratch, mounts, RunThrough).check([operations_of(source.kind)] * 2)


def test_write_back_answers_as_the_share_does_and_lands_unseen(source, mount, scratch):
    mounts = [mount(source.a, "--writes", "back").path, mount(source.b).path]
    # SFTP shows no count of links, so a file with two is replaced whole like any other.
    lacking = (*do.LOCKS, do.link) if source.kind == "sshfs" else do.LOCKS
    writes = [op for op in operations_of(source.kind) if op not in lacking]
    Trial(source, scratch, mounts, RunBack).check([writes, do.OBSERVATIONS])
