"""A seeded job that saves checkpoints, and what the share may show wherever that job is cut short."""

import os
import random
from collections.abc import Callable
from typing import NamedTuple

from writing import files_in, fsync_path

from rig import KIB

SHARDS = ["0.distcp", "1.distcp"]
LOG, TABLE, MODEL, MARKER = "train.log", "table.bin", "model.pt", "_SUCCESS"
EDITED_IN_PLACE = (LOG, TABLE)


class Step(NamedTuple):
    what: str
    run: Callable[[], object]
    effect: dict[str, bytes | None]  # by path; None for a file that goes


class Job:
    """Works in the directory `name`, which starts with a whole checkpoint, a model, a log and a table.

    `sync_rate` is the chance that a step is followed by the fsyncs that make it safe from a loss of power.
    """

    def __init__(self, node, name, seed, *, sync_rate=0.5, checkpoints=2):
        self.root, self.landed = node.path / name, node.disk / name
        self.random = random.Random(seed)
        self.sync_rate = sync_rate
        self.done = 0
        self.error = None
        self.torn = {}
        self.drafts = {}  # whole files that no state shows, because one step makes and renames them

        first = {f"0/{shard}": self._content() for shard in SHARDS} | {f"0/{MARKER}": b"0"}
        first |= {MODEL: self._content(), LOG: b"start\n", TABLE: self.random.randbytes(80 * KIB)}
        (self.landed / "0").mkdir(parents=True)
        for path, content in first.items():
            (self.landed / path).write_bytes(content)
        self.states = [first]  # the files after each number of steps
        self.steps = []
        for number in range(1, checkpoints + 1):
            self._plan_checkpoint(number)

    def run(self):
        """Stops at the first error, as a job would."""
        for step in self.steps:
            try:
                step.run()
            except OSError as error:
                self.error = error
                print(f"{self.root.name}: step {self.done}, {step.what}: {error}")
                return
            self.done += 1

    def forgive_torn_save(self):
        """What a writer closes after a failed write lands as it is, as on the share itself."""
        if self.error is not None:
            for path in self.steps[self.done].effect.keys() - EDITED_IN_PLACE:
                self.torn[path] = self.drafts.get(path) or self.states[self.done + 1].get(path) or b""

    def _is_torn(self, path, content):
        return content is not None and path in self.torn and self.torn[path].startswith(content)

    def check_order(self):
        """What holds at any moment, even with a flush under way or cut short."""
        found = self._without_rescued(self._files(self.landed))
        for path, content in found.items():
            if path not in EDITED_IN_PLACE:
                wholes = [files.get(path) for files in (*self.states, self.drafts)]
                assert content in wholes or self._is_torn(path, content), f"{path} is not whole"
        marked = [path.split("/")[0] for path in found if path.endswith(MARKER)]
        assert marked, "no checkpoint is left"
        for number in marked:
            assert all(f"{number}/{shard}" in found for shard in SHARDS), f"{number} lacks a shard"
        assert MODEL in found

    def check_complete(self):
        """Every step that returned has landed. The one that failed may have, in part."""
        found = self._without_rescued(files_in(self.landed))
        expected = dict(self.states[self.done])
        if self.error is not None:
            for path in self.steps[self.done].effect:
                before, after = expected.pop(path, None), self.states[self.done + 1].get(path)
                self._check_between(path, found.pop(path, None), before, after)
        assert sorted(found) == sorted(expected)
        for path, content in expected.items():
            assert found[path] == content, path

    def check_mount_agrees(self):
        assert files_in(self.root) == self._files(self.landed)

    def _without_rescued(self, files):
        """A save that was synced, but still open at a crash, lands beside the file that it would replace."""
        cut_short = self.steps[self.done].effect if self.error is not None else {}
        rescued = {f"{path}.stoker-conflict": content for path, content in cut_short.items()}
        if self.error is not None:  # the empty sample by which a first create learns the share's ways
            files = {path: data for path, data in files.items() if data or "/.stoker-upload-" not in path}
        return {path: data for path, data in files.items() if rescued.get(path.rpartition("-")[0]) != data}

    def _check_between(self, path, found, before, after):
        if path == LOG:
            assert found.startswith(before) and after.startswith(found.rstrip(b"\0"))
        elif path == TABLE:
            assert all(byte in pair for byte, *pair in zip(found, before, after, strict=True))
        elif not self._is_torn(path, found):
            assert found in (before, after, self.drafts.get(path, after)), f"{path} is not whole"

    @staticmethod
    def _files(root):
        return {path: content for path, content in files_in(root).items() if "/.stoker-" not in f"/{path}"}

    def _content(self):
        return self.random.randbytes(self.random.choice([1, 3 * KIB, 70 * KIB, 300 * KIB]))

    def _add(self, what, action, effect):
        def run():
            action(syncs)
            if syncs:
                for directory in {(self.root / path).parent for path in effect} or [self.root]:
                    fsync_path(directory)

        syncs = self.random.random() < self.sync_rate
        self.steps.append(Step(what, run, effect))
        self.states.append(
            {path: data for path, data in (self.states[-1] | effect).items() if data is not None}
        )

    def _write(self, path, content, syncs, *, mode="wb", offset=None, rename_to=None):
        with open(self.root / path, mode, buffering=0) as file:
            if offset is not None:
                file.seek(offset)
            written = 0
            while written < len(content):
                written += file.write(content[written : written + len(content) // 2 + 1])
            if rename_to is not None:
                os.rename(self.root / path, self.root / rename_to)
            if syncs:
                os.fsync(file.fileno())

    def _plan_save(self, path, content):
        """In one of the ways that real savers have."""
        draft = f"{path}.tmp"
        way = self.random.choice(["directly", "renamed", "renamed while open", "linked"])
        if way == "directly" or (way == "linked" and path in self.states[-1]):
            self._add(f"save {path}", lambda syncs: self._write(path, content, syncs), {path: content})
        elif way == "renamed while open":
            self._add(
                f"save {path}, {way}",
                lambda syncs: self._write(draft, content, syncs, rename_to=path),
                {path: content, draft: None},
            )
            self.drafts[draft] = content
        else:
            self._add(f"save {draft}", lambda syncs: self._write(draft, content, syncs), {draft: content})
            if way == "linked":
                self._add(
                    f"link {path}", lambda _: os.link(self.root / draft, self.root / path), {path: content}
                )
                self._plan_removal(draft)
            else:
                effect = {path: content, draft: None}
                self._add(
                    f"rename to {path}", lambda _: os.rename(self.root / draft, self.root / path), effect
                )

    def _plan_removal(self, path):
        self._add(f"remove {path}", lambda _: os.unlink(self.root / path), {path: None})

    def _plan_checkpoint(self, number):
        line, row, offset = f"step {number}\n".encode(), self.random.randbytes(5000), number * 21 * KIB
        table = self.states[-1][TABLE]
        table = table[:offset] + row + table[offset + len(row) :]

        self._add(f"mkdir {number}", lambda _: os.mkdir(self.root / f"{number}"), {})
        for shard in SHARDS:
            self._plan_save(f"{number}/{shard}", self._content())
        self._plan_save(f"{number}/{MARKER}", f"marker {number}".encode())
        self._add(
            "log", lambda syncs: self._write(LOG, line, syncs, mode="ab"), {LOG: self.states[-1][LOG] + line}
        )
        self._add(
            "edit", lambda syncs: self._write(TABLE, row, syncs, mode="r+b", offset=offset), {TABLE: table}
        )
        self._plan_save(MODEL, self._content())
        for name in MARKER, *SHARDS:
            self._plan_removal(f"{number - 1}/{name}")
        self._add(f"rmdir {number - 1}", lambda _: os.rmdir(self.root / f"{number - 1}"), {})
