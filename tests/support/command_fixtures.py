import shutil
import subprocess
from typing import NamedTuple

import pytest

from opweld import cli
from support.declarations import BACKWARD, BODIES, FORWARD, HEADER, ROOT


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command line in this process, from an empty project."""
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)

    def run_command(*args):
        capsys.readouterr()
        status = cli.run([str(arg) for arg in args])
        return Outcome(status, *capsys.readouterr())

    return run_command


@pytest.fixture
def make_library(tmp_path):
    def make(forward=FORWARD, backward=BACKWARD, bodies=BODIES, name="demo"):
        folder = tmp_path / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "ops.yaml").write_text(HEADER + forward, "utf-8")
        (folder / "backward.yaml").write_text("format: 1\nops:\n" + backward, "utf-8")
        (folder / "bodies.py").write_text(bodies, "utf-8")
        return folder

    return make


@pytest.fixture(scope="session")
def upstream_files():
    folder = ROOT.parent / "shared" / "upstream"
    if not folder.is_dir():
        pytest.skip("Paddle's and OneFlow's own files are not beside this checkout")
    return folder


@pytest.fixture
def commit(tmp_path):
    if not shutil.which("git"):
        pytest.skip("git is not installed")

    def commit_all():
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=0"]
        for args in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "."]):
            subprocess.run(["git", *args], cwd=tmp_path, check=True, capture_output=True)

    return commit_all
