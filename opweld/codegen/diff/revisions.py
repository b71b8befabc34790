"""The YAML files of a path, as a git revision has them."""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path

from ..source.nodes import MAX_FILE_BYTES
from ..source.project import UsageError


def check_out(revision: str, path: Path, into: Path) -> Path | None:
    """Copy the YAML files of `path`'s folder into `into`, and give the path that stands for it.

    None means that the revision has no such library yet.
    """
    folder = path if path.is_dir() else path.parent
    try:
        commit = _git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except UsageError as error:
        with contextlib.suppress(UsageError):
            if revision == "HEAD" and _git(folder, "symbolic-ref", "HEAD"):
                return None  # A branch with no commit yet.
        raise UsageError(f"`{revision}` is neither a path nor a git revision: {error}") from None
    for line in filter(
        None, _git(folder, "ls-tree", "-z", "-l", commit.decode().strip()).split(b"\0")
    ):
        details, _, raw_name = line.partition(b"\t")
        mode, _, blob, size = details.decode().split()
        name = Path(os.fsdecode(raw_name)).name
        if not (name.endswith((".yaml", ".yml")) or (name == path.name and folder != path)):
            continue
        if mode == "120000":
            raise UsageError(f"{folder / name} is a symbolic link in `{revision}`: name its folder")
        if size.isdigit() and int(size) > MAX_FILE_BYTES:
            raise UsageError(f"{folder / name} is over the size limit in `{revision}`")
        if size.isdigit():
            (into / name).write_bytes(_git(folder, "cat-file", "blob", blob))
    if folder != path:
        return into / path.name if (into / path.name).exists() else None
    return into if any(into.iterdir()) else None


def _git(folder: Path, *args: str) -> bytes:
    # Inside a hook, git's variables would make it take `folder` for the top of the tree.
    hooks = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
    environment = {name: value for name, value in os.environ.items() if name not in hooks}
    try:
        done = subprocess.run(
            ["git", *args], cwd=folder, env=environment, capture_output=True, check=False
        )
    except FileNotFoundError:
        raise UsageError("git is not installed") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
        raise UsageError(f'git says "{said}"')
    return done.stdout
