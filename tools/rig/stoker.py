"""Running the stoker command, and mounts made with it."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .daemon import Daemon
from .errors import RigError
from .programs import BUILD, find_program


def stoker_program() -> Path:
    return find_program("STOKER", BUILD / "tools/stoker")


def _require_hooks(env: Mapping[str, str] | None) -> None:
    """A release build would ignore a test hook, and the test would then fail for no visible reason."""
    for name in env or ():
        if name.startswith("STOKER_") and name.encode() not in stoker_program().read_bytes():
            raise RigError(f"{stoker_program()} ignores ${name}; configure its build with -Dtest_hooks=true")


def run_stoker(
    *args: object,
    prefix: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    check: bool = False,
    timeout: float = 60,
    **options: Any,
) -> subprocess.CompletedProcess[str]:
    """Runs stoker, behind the words of `prefix` and with `env` added, and captures its output as text."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(
        [*prefix, str(stoker_program()), *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=timeout,
        check=False,
        **options,
    )
    if check and result.returncode != 0:
        raise RigError(f"stoker {args[0]} ended with status {result.returncode}: {result.stderr.strip()}")
    return result


class StokerMount(Daemon):
    """A foreground `stoker mount` of `source` at `path`. With `cache` None, stoker picks the directory.

    `prefix` is a command that execs the daemon, such as prlimit or setpriv.
    """

    def __init__(
        self,
        source: str | Path,
        path: Path,
        *flags: object,
        cache: Path | None,
        prefix: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        _require_hooks(env)
        self.source = Path(source)
        self.cache = cache
        command = [*prefix, stoker_program(), "mount", source, path, "--foreground"]
        if cache is not None:
            command += ["--cache-dir", cache]
        super().__init__([*command, *map(str, flags)], path, env=env)

    def status(self) -> dict[str, Any]:
        result = run_stoker("status", self.path, "--json", env=self._env, check=True)
        report: dict[str, Any] = json.loads(result.stdout)
        return report
