"""Follow docs/tutorial.md from its first command to its last."""

import re
import shlex

import pytest

from support.backends import HAS_GPU, needs_nvrtc
from support.libraries import ROOT, change, python

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)


@needs_nvrtc
@pytest.mark.end_to_end
def test_the_tutorial(tmp_path):
    folder, printed = tmp_path, ""

    def run(*args, status=0):
        done = python(*args, cwd=folder)
        print(*args, f"\n{done.stdout}{done.stderr}", flush=True)
        assert done.returncode == status
        return done.stdout

    for kind, text in BLOCKS:
        if kind == "console":  # Installing is the subject of the test of the wheels.
            assert text.startswith("$ pip install")
        elif kind == "sh":
            for line in text.splitlines():
                words = shlex.split(line, comments=True)
                fails = line.endswith("# fails") or (line.endswith("# needs a GPU") and not HAS_GPU)
                if words[0] == "cd":
                    folder /= words[1]
                else:
                    printed = run("-m", *words, status=int(fails))
        elif kind == "python":
            printed = run("-c", text)
        elif kind == "text":
            assert re.match(re.escape(text).replace(re.escape("..."), ".*"), printed), printed
        elif kind == "yaml":
            with (folder / "myops" / "ops.yaml").open("a") as file:
                file.write(text)
        else:
            assert kind == "diff"
            head, *lines = text.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
            change(folder / head.split()[1], old, new)
    assert "4 passed" in printed
