"""The manual, the JSON Schema and the shipped CI files agree with the code."""

import json
import re
import shlex
import subprocess
from typing import get_args

import jsonschema
import numpy as np
import pytest
import yaml

import opweld
from opweld.codegen.emit.schema import json_schema
from opweld.codegen.frontend import keys
from opweld.codegen.source import project
from opweld.codegen.source.diagnostics import FaultCode
from support.declarations import FEATURES, NATIVE, ROOT, edit, imported

DIAGNOSTICS = (ROOT / "docs" / "diagnostics.md").read_text()
LANGUAGE = (ROOT / "docs" / "op-language.md").read_text()
SECTIONS = dict(
    part.partition("\n## ")[0].split("\n", 1) for part in DIAGNOSTICS.split("\n### ")[1:]
)
COMPOSITE = DIAGNOSTICS.partition("\n## Composites")[2].partition("\n### ")[0]


def blocks(text):
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def test_every_code_has_a_section():
    assert sorted(SECTIONS) == sorted(get_args(FaultCode))


@pytest.mark.parametrize("code", SECTIONS)
def test_each_example_gives_its_code_and_its_fix_removes_it(run, tmp_path, code):
    names = ("ops.yaml", "bodies.py", "paddle.yaml", "oneflow.yaml")
    files = {name: text for name, (_, text) in zip(names, blocks(DIAGNOSTICS), strict=False)}
    if code.startswith("body-"):  # Running a composite is slow, so only these have one.
        files |= {name: text for name, (_, text) in zip(names, blocks(COMPOSITE), strict=False)}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def found():
        report = run("check", "--run", "--format", "json", ".", "paddle.yaml", "oneflow.yaml").out
        return {(fault["severity"], fault["code"]) for fault in json.loads(report)["diagnostics"]}

    assert found() == set()
    ((kind, example),) = blocks(SECTIONS[code])
    if kind == "sh":
        subprocess.run(["sh", "-c", example], cwd=tmp_path, check=True)
    else:
        lines = example.splitlines(keepends=True)
        broken, fixed = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        name = next(name for name, text in files.items() if fixed in text)
        (tmp_path / name).write_text(edit(files[name], fixed, broken))
    assert ("warning" if "A warning:" in SECTIONS[code] else "error", code) in found()


def test_the_manuals_example_runs(run, tmp_path):
    for _, text in blocks(LANGUAGE)[:3]:
        (tmp_path / text.split()[1]).write_text(text)
    assert (run("check", "--strict").status, run("gen").status) == (0, 0)
    x = np.array([[1, 2]], np.float32)
    with imported(tmp_path) as lib:
        y, pullback = opweld.vjp(lib.api.scale, x, x[0], 3)
        assert (y.tolist(), pullback(x)["weight"].tolist()) == ([[3, 12]], [3, 12])


def test_the_manual_has_a_row_for_every_key():
    first_cells = " ".join(re.findall(r"(?m)^\| (.*?) \|", LANGUAGE))
    every = (*keys.FORWARD, *keys.REQUIREMENT, *keys.BACKWARD)
    assert [key for key in every if f"`{key}`" not in first_cells] == []


def test_the_committed_schema_is_current(run):
    committed = (ROOT / "schema" / "opweld.schema.json").read_text()
    assert committed == run("schema").out, "run: opweld schema > schema/opweld.schema.json"


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json_schema())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_accepts_valid_files(validator):
    for text in (FEATURES, *(path.read_text() for path in project.library_files(project.BUILT_IN))):
        validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "change",
    [
        ("optional:", "optinal:"),
        ("format: 1", "format: 2"),
        ("bodies.plan", "plan"),
        ("    grads: [x, weight]\n", ""),
        ("saves:", "optional:"),
        ("[weight]", "{weight: 1}"),
        ("    optional:", "    require: [{means: a weight}]\n    optional:"),
    ],
)
def test_the_schema_rejects_mistakes(validator, change):
    assert validator.is_valid(yaml.safe_load(NATIVE))
    assert not validator.is_valid(yaml.safe_load(edit(NATIVE, *change)))


def test_the_hooks_and_the_workflow_run_real_commands(run, make_library, commit):
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "schemas.yml").read_text())
    steps = [step.get("run", "") for step in workflow["jobs"]["schemas"]["steps"]]
    lines = [hook["entry"] for hook in hooks] + [s for s in steps if s.startswith("opweld")]
    make_library()
    commit()
    run("gen")
    commit()
    assert [run(*shlex.split(line)[1:]).status for line in lines] == [0] * 6
    make_library(edit(NATIVE.split("ops:\n")[1], "alpha", "beta"), "")
    assert [run(*shlex.split(line)[1:]).status for line in lines] == [1] * 6
