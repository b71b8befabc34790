import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from opweld import cli


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run `opweld` in this process, from an empty project. Its imports are undone after."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def invoke(*args):
        capsys.readouterr()
        status = cli.run(list(map(str, args)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    yield invoke
    for name, module in list(sys.modules.items()):
        if Path(vars(module).get("__file__") or "/").is_relative_to(tmp_path):
            del sys.modules[name]


@pytest.fixture
def library(command, tmp_path):
    """Make the library `demo` from the text of its entries."""

    def make(entries=" []\n", name="demo", **modules):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "ops.yaml").write_text(f"format: 1\nlibrary: demo\nops:{entries}")
        for module, text in modules.items():
            (folder / f"{module}.py").write_text(text)
        outcome = command("gen", folder)
        assert outcome.status == 0, outcome.err
        return folder

    return make


@pytest.fixture
def gain(command, library):
    """A library with the op that `opweld new gain` writes."""
    folder = library()
    assert command("new", "gain").status == 0
    return folder
