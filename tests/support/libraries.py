"""Paths, edits and child processes for the tests of users' libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.backends import GPU_MARKS, HAS_GPU

ROOT = Path(__file__).parents[2]
ROTARY = ROOT / "examples" / "rotary"

without_gpu = pytest.mark.skipif(HAS_GPU, reason="is about a machine with no GPU")


def on_gpu(test):
    for mark in GPU_MARKS:
        test = mark(test)
    return test


def change(path, old, new):
    """Replace text that occurs once. Gives its line number."""
    text = path.read_text()
    assert text.count(old) == 1, (path, old)
    path.write_text(text.replace(old, new))
    return text[: text.index(old)].count("\n") + 1


def snapshot(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def python(*args, cwd, path=ROOT):
    """Run a fresh interpreter that finds opweld under `path`."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(path), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )


def on_two_ranks(script, argument):
    """Run a script twice at once, with its rank and this argument. Both must succeed."""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), argument], env=environment)
        for rank in range(2)
    ]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
