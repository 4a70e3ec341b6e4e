"""Random actions for joined nodes that take turns, to be held against a plain directory."""

import errno
import os
import shutil
import stat


def describe(path):
    facts = path.lstat()
    if stat.S_ISDIR(facts.st_mode):
        return "directory"
    return os.readlink(path) if stat.S_ISLNK(facts.st_mode) else (facts.st_mode, facts.st_size)


def contents_of(top):
    return {str(path.relative_to(top)): outcome_of(type(path).read_bytes, path) for path in top.rglob("*")}


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


def edit(path, content):
    with path.open("r+b") as file:
        file.write(content[:7])


def save(path, content):
    path.with_name("temporary").write_bytes(content)
    path.with_name("temporary").rename(path)


def renew(path):
    shutil.rmtree(path)
    path.mkdir()


def random_action(rng):
    """Returns what it does in words, and as a function of the top directory."""
    directories = ["last", "best", "last/sub", "best/sub"]
    folder, other_folder = rng.sample(directories, 2)
    name, other = (
        f"{rng.choice(['.', *directories[:2] * 2, *directories[2:]])}/{rng.choice(['a', 'b', '.metadata'])}"
        for _ in range(2)
    )
    content = rng.randbytes(rng.choice([0, 10, 5000, 200_000]))
    mode = rng.choice([0o600, 0o644])
    actions = [
        (6, f"write {name}", lambda top: (top / name).write_bytes(content)),
        (3, f"save {name}", lambda top: save(top / name, content)),
        (1, f"create {name}", lambda top: (top / name).touch(exist_ok=False)),
        (1, f"append {name}", lambda top: append(top / name, content)),
        (1, f"edit {name}", lambda top: edit(top / name, content)),
        (1, f"truncate {name}", lambda top: os.truncate(top / name, 3)),
        (1, f"chmod {name}", lambda top: (top / name).chmod(mode)),
        (2, f"remove {name}", lambda top: (top / name).unlink()),
        (3, f"rename {name} {other}", lambda top: os.rename(top / name, top / other)),
        (1, f"link {name} {other}", lambda top: os.link(top / name, top / other, follow_symlinks=False)),
        (0.5, f"symlink {name}", lambda top: (top / name).symlink_to("b")),
        (4, f"mkdir {folder}", lambda top: (top / folder).mkdir()),
        (1, f"rmdir {folder}", lambda top: (top / folder).rmdir()),
        (1, f"rmtree {folder}", lambda top: shutil.rmtree(top / folder)),
        (1, f"renew {folder}", lambda top: renew(top / folder)),
        (2, f"rename {folder} {other_folder}", lambda top: os.rename(top / folder, top / other_folder)),
        (6, f"read {name}", lambda top: (top / name).read_bytes()),
        (6, f"stat {name}", lambda top: describe(top / name)),
        (4, f"list {folder}", lambda top: sorted(os.listdir(top / folder))),
        (2, "list .", lambda top: sorted(os.listdir(top))),
        (1, "read all", contents_of),
    ]
    return rng.choices(actions, [weight for weight, *_ in actions])[0][1:]


def outcome_of(action, top):
    try:
        return action(top)
    except OSError as error:
        return errno.errorcode[error.errno]
