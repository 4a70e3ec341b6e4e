"""Random histories of two nodes, and what a share may answer at each step.

The right answer is that of a local directory. A share's client may give another from its caches, and what
those hold depends on timing, and on the calls of the daemon above it. So the plan removes the doubt:

- Names. A path is in doubt for a node once the other has changed what it leads to. Before the node uses it,
  the client's entry expires, as it may at any time; that happens beneath Stoker, which is not told. Where the
  client must recover by itself, because all that it can have cached is a handle that has gone stale, nothing
  expires, and the answer must still be right.
- Attributes never expire. `stat` may give any size that the file has had since the node last read it.
- Bytes are never in doubt, since an open is checked on the server.
"""

import os
import random
import stat
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePath

import operations as do
from operations import outcome_of

DIRECTORY_NAMES = ("train", "logs", "checkpoints")
# One list for each class of file.
FILE_NAMES = (
    ("results.csv", "rows.jsonl", "part.parquet", "shard.tar", "cat.jpg", "table.h5", "0.0"),
    ("last.pt", "model.safetensors", "weights.npy"),
    ("config.json", "run.log", "events.out.tfevents.1", "LOCK"),
)
SIZES = (0, 9, 9, 100, 100, 4096, 5000, 70_000, 300_000)
WEIGHTS = {do.read: 9, do.listdir: 3, do.stat: 2, do.write: 4, do.replace: 3, do.rename: 3, do.overwrite: 3}
# A client that meets a stale handle in these looks the path up again.
RECOVERING = (do.read, do.read_mapped, do.listdir, do.write, do.overwrite, do.append, do.truncate)
EXCLUSIVE = (do.create, do.mkdir)


@dataclass(frozen=True)
class Step:
    node: int
    operation: object
    arguments: tuple
    pauses: bool = False  # first, until the server's clock has ticked

    def __str__(self):
        return (
            f"{'AB'[self.node]}: {self.operation.__name__}{self.arguments}".replace(",)", ")")
            + " after a pause" * self.pauses
        )

    def run(self, roots):
        return outcome_of(self.operation, roots[self.node], roots[1 - self.node], *self.arguments)

    @property
    def paths(self):
        return self.arguments[: 2 if self.operation in (do.rename, do.move_directory, do.link) else 1]


@dataclass
class Expectation:
    step: Step
    answer: object = None
    stale_answers: set = field(default_factory=set)  # right too, from a client that caches attributes
    replaced_answers: set = field(default_factory=set)  # and these, if a rewrite makes a new file
    meets_twin: bool = False  # its two paths may have led to one file
    expiring: dict = field(default_factory=dict)  # by node, the paths that expire before the step


def list_tree(root, prefix=""):
    """The attributes of all below `root`, by path."""
    found = {}
    for entry in list(os.scandir(f"{root}/{prefix}")):
        found[prefix + entry.name] = entry.stat(follow_symlinks=False)
        if entry.is_dir(follow_symlinks=False):
            found |= list_tree(root, f"{prefix}{entry.name}/")
    return dict(sorted(found.items()))


class Planner:
    """Plays steps in the empty local directory `root`, and keeps what is to be expected of each.

    `recovers` is whether the share's client notices stale handles. If not, any change puts all in doubt.
    A FUSE client, unlike NFS, looks up the name of a new directory, and the kernel does not retry that.
    """

    def __init__(self, root, recovers, is_nfs):
        self.root = root
        self._recovers = recovers
        self._recovering = (*RECOVERING, do.create, *[do.mkdir] * is_nfs)
        self.plan = []
        self.tree = {}
        self._pins = {}  # by inode number, a descriptor that keeps the number from being used again
        self._doubts = [
            defaultdict(set),
            defaultdict(set),
        ]  # by node and path, former inodes; None for absent
        self._linked = defaultdict(set)  # by path, the inodes with several names that it has had
        self._sizes = [defaultdict(set), defaultdict(set)]  # by node and inode
        self._sizes_by_path = [defaultdict(set), defaultdict(set)]

    def close(self):
        for fd in self._pins.values():
            os.close(fd)

    def add(self, step):
        expected = Expectation(step)
        if step.operation in (do.rename, do.move_directory):
            old, new = step.paths
            expected.meets_twin = bool(self._linked[old] & self._linked[new]) or old == new not in self.tree
        for node in (0, 1) if step.operation in do.LOCKS else (step.node,):
            if self._is_in_doubt(node, step):
                expected.expiring[node] = sorted(self._doubts[node])
                self._doubts[node].clear()

        expected.answer = step.run([self.root, self.root])
        if step.operation not in do.OBSERVATIONS:
            self._note_changes(step)
        elif found := self.tree.get(step.paths[0]):
            if step.operation is do.stat and stat.S_ISREG(found.st_mode):
                expected.stale_answers = set(self._sizes[step.node][found.st_ino])
                expected.replaced_answers = set(self._sizes_by_path[step.node][step.paths[0]])
            if step.operation is do.read:
                self._sizes_by_path[step.node][step.paths[0]] = {found.st_size}
                self._sizes[step.node][found.st_ino] = {found.st_size}
        self.plan.append(expected)

    def _note_changes(self, step):
        before, self.tree = self.tree, list_tree(self.root)
        for path, found in self.tree.items():
            if found.st_ino not in self._pins:
                self._pins[found.st_ino] = os.open(self.root / path, os.O_PATH | os.O_NOFOLLOW)
            if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode):
                self._linked[path].add(found.st_ino)
            for sizes in self._sizes:
                sizes[found.st_ino].add(found.st_size)
            for sizes in self._sizes_by_path:
                sizes[path].add(found.st_size)
        for path in before.keys() | self.tree.keys():
            old, new = (tree[path].st_ino if path in tree else None for tree in (before, self.tree))
            if old != new or not self._recovers:
                self._doubts[1 - step.node][path].add(old)

    def _is_in_doubt(self, node, step):
        doubts, path = self._doubts[node], step.paths[0]
        is_link = path in self.tree and stat.S_ISLNK(self.tree[path].st_mode)
        if is_link or not self._recovers or step.operation not in self._recovering:
            return bool(doubts)
        for part in path, *map(str, PurePath(path).parents):
            for inode in doubts.get(part, ()):
                if inode is None and part == path and step.operation in EXCLUSIVE:
                    continue
                former = None if inode is None else os.fstat(self._pins[inode])
                if former is None or former.st_nlink > 0 or stat.S_ISLNK(former.st_mode):
                    return True
        return False


class Author:
    """Chooses steps that mostly succeed, and that come back to the paths of the steps before them."""

    def __init__(self, seed, planner):
        self._random = random.Random(seed)
        self._planner = planner
        self._names = [self._random.choice(names) for names in (FILE_NAMES[0], *FILE_NAMES)]
        self._recent = []

    def _existing(self, is_directory):
        tree = self._planner.tree
        return [path for path in tree if stat.S_ISDIR(tree[path].st_mode) == is_directory]

    def _any_path(self, names):
        parent = self._random.choice([".", *(path for path in self._existing(True) if path.count("/") < 2)])
        return str(PurePath(parent, self._random.choice(names)))

    def _file(self):
        choices = self._random.choices([self._recent[-4:], self._existing(False), []], [5, 4, 1])[0]
        return self._random.choice(choices) if choices else self._any_path(self._names)

    def _directory(self):
        choices = self._existing(True) if self._random.random() < 0.85 else []
        return self._random.choice(choices) if choices else self._any_path(DIRECTORY_NAMES)

    def _arguments(self, operation, tag):
        chance, path = self._random.random(), self._file()
        size = self._random.choice(SIZES)
        if path in self._planner.tree and self._random.random() < 0.6:
            size = self._planner.tree[path].st_size
        match operation:
            case do.rename if chance < 0.2:
                path = self._directory()
                beside = (str(PurePath(path).with_name(name)) for name in (*DIRECTORY_NAMES, f"old{tag}"))
                return path, next(new for new in beside if new not in self._planner.tree)
            case do.move_directory:
                return self._directory(), self._any_path(DIRECTORY_NAMES)
            case do.rename | do.link:
                return path, self._any_path(self._names)
            case do.symlink:
                return self._any_path(self._names), self._random.choice(self._names)
            case do.mkdir:
                return (self._any_path(DIRECTORY_NAMES),)
            case do.rmdir:
                return (self._directory(),)
            case do.listdir:
                return (str(PurePath(path).parent) if chance < 0.6 else self._directory(),)
            case do.recreate:
                return path if "/" in path else f"{self._directory()}/{path}", size, tag
            case do.truncate:
                return path, self._random.choice(SIZES)
            case do.write | do.create if chance < 0.4:
                return self._any_path(self._names), size, tag
            case do.write | do.create | do.replace | do.overwrite | do.append | do.read_under_lock:
                return path, size, tag
        return (path,)

    def write(self, length, operations):
        """Adds `length` steps to the plan. `operations` has those of each node."""
        node = 0
        for tag in range(length):
            if self._random.random() < 0.35:
                node = 1 - node
            weights = [WEIGHTS.get(operation, 1.5) for operation in operations[node]]
            [operation] = self._random.choices(operations[node], weights)
            step = Step(node, operation, self._arguments(operation, tag), pauses=tag % 40 == 30)
            self._planner.add(step)
            self._recent += [path for path in step.paths if PurePath(path).name in self._names]
