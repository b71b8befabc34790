"""Find libraries, and the files that make one up."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from .diagnostics import Report

BUILT_IN = Path(__file__).parents[2]
OPS_FILE = "ops.yaml"
BACKWARD_FILE = "backward.yaml"

_PROJECT_MARKS = ("pyproject.toml", "setup.py", ".git")


class UsageError(Exception):
    """The command was given something that it cannot work on."""


def no_such_op(name: str, known: Collection[str]) -> UsageError:
    hint = Report().suggest(name, known) or "see `opweld list`"
    return UsageError(f"there is no op `{name}`; {hint}")


def libraries_near(start: Path) -> list[Path]:
    """The current project's libraries: the nearest `ops.yaml` here, one level down, or above."""
    here = start.resolve()
    for depth, folder in enumerate((here, *here.parents)):
        shown = Path(*[".."] * depth)
        if (folder / OPS_FILE).is_file():
            return [shown]
        is_root = any((folder / mark).exists() for mark in _PROJECT_MARKS)
        if is_root or depth == 0:
            found = sorted([*folder.glob(f"*/{OPS_FILE}"), *folder.glob(f"src/*/{OPS_FILE}")])
            if found or is_root:
                return [shown / path.parent.relative_to(folder) for path in found]
    return []


def default_libraries() -> list[Path]:
    if found := libraries_near(Path.cwd()):
        return found
    raise UsageError(f"no {OPS_FILE} in this project: name a folder that has one")


def library_files(path: Path) -> list[Path]:
    """A folder's `ops.yaml`, or the given file, together with its other half if that exists.

    `ops.yaml` pairs with `backward.yaml`, and `fused_ops.yaml` with `fused_backward.yaml`.
    """
    if path.is_dir():
        if not (path / OPS_FILE).is_file():
            raise UsageError(f"the folder {path} has no {OPS_FILE}")
        path /= OPS_FILE
    elif not path.exists():
        raise UsageError(f"{path} does not exist")
    halves = [path]
    for half in ("ops", "backward"):
        if path.stem.endswith(half):
            prefix = path.stem.removesuffix(half)
            halves = [path.with_stem(prefix + "ops"), path.with_stem(prefix + "backward")]
    return [half for half in halves if half.exists()]


def is_yaml(path: Path) -> bool:
    return path.suffix in (".yaml", ".yml") and path.is_file()
