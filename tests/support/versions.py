"""Versions of one op's declaration that differ in a trait or two."""

import itertools
import json
import re

from support.declarations import read

MAX_VERSIONS = 10
FLOATS = ["float16", "bfloat16", "float32"]

# The first choice is the usual one. Each is merged into `BASE`, where None removes a key.
TRAITS = {
    "library": [{}, {"library": "other"}],
    "op name": [{}, {"op": "g", "aliases": {"f": "g"}}, {"op": "g"}],
    "input name": [{}, {"rename": {"w": "v"}}, {"aliases": {"v": "w"}}],
    "attribute name": [{}, {"rename": {"n": "m"}}, {"aliases": {"m": "n"}}],
    "attribute type": [
        {"args": {"n": text}} for text in ("int = 1", "int = 2", "float = 1", "int = null", "int")
    ],
    "new attribute": [
        {},
        {"args": {"k": "int = 0"}},
        {"args": {"k": "int"}, "keyword_only": ["k"]},
        {"args": {"x_shape": "int = 0"}},
        {"args": {"output_mask": "int = 0"}},
        {"args": {"k": "int = 0"}, "keyword_only": ["n", "mode"]},
        {"keyword_only": ["n", "mode"]},
    ],
    "new input": [{}, {"args": {"b": "T[H]"}, "optional": ["b"]}],
    "keyword-only": [{"keyword_only": names} for names in ([], ["mode"], ["n"], ["n", "mode"])],
    "optional input": [{"optional": ["w"]}, {}],
    "enum": [
        {},
        {"args": {"mode": "enum(up, down, left) = up"}, "random": "mode == left"},
        {"rename": {"up": "up_too"}},
        {"aliases": {"u": "down"}},
        {"require": ["mode != up or H > 1"]},
        {"require": ["mode != up or H > 1"], "rename": {"up": "up_too"}},
        {"args": {"mode": "str = up"}},
    ],
    "dtypes": [
        {"dtypes": {"T": choices}}
        for choices in (FLOATS, ["float32"], ["float16", "float32"], [*FLOATS, "float64"])
    ],
    "second symbol": [
        {},
        *(
            {"dtypes": {"W": choices}, "dtype of": {"w": "W", "y": result}}
            for choices in (["T", "acc(T)"], ["acc(T)", "T"])
            for result in "TW"
        ),
    ],
    "symbol order": [
        {},
        {"dtypes": {"W": FLOATS}, "dtype of": {"w": "W"}},
        {"dtypes": {"W": FLOATS}, "dtype of": {"w": "W"}, "last symbol": "T"},
    ],
    "autocast": [{}, {"autocast": "keep"}],
    "input shape": [
        {"args": {"x": text}, "output": {"y": "T[*x.shape]"}} if text else {}
        for text in ("", "T[*B, H]", "T[H, *B]", "T[*B, N, H]", "T[N, H]", "T[H, H]", "T[2, H]")
    ],
    "optional shape": [
        {"args": {"w": f"T[{dims}]"}} for dims in ("H", "~H", "K", "*K", "H * n", "~*B, ~H")
    ],
    "output shape": [
        {"output": {"y": f"T[{dims}]"}} if dims else {}
        for dims in ("", "*B, H * 1", "*B, H * n", "*B, H if present(w) else 1")
    ],
    "requirement": [
        {"require": [rule]} if rule else {}
        for rule in (
            *("", "H > 1", "H >= 1", "H != 0", "H % 2 == 0", "H in (1, 2)", "mode != up or n > 0"),
            *("w.ndim == 1 and H > 1", "x.dtype == float32", "not present(w) or H > 1"),
        )
    ],
    "division": [
        {},
        {"let": {"D": "8 // H"}},
        {"let": {"D": "8 // max(H, 1)"}},
        {"let": {"D": "8 // H if H > 0 else x.shape[-1]"}},
        {"let": {"D": "x.shape[1]"}},
        {"require": ["H == 0 or 8 // H > 0"]},
        {"require": ["8 // H > 0 or H == 0"]},
    ],
    "new output": [
        {},
        {"output": {"z": "T[H]"}},
        {"output": {"z": "T[H]"}, "args": {"both": "bool = false"}, "when": {"z": "both"}},
    ],
    "intermediate": [
        {},
        *(
            {"output": {"s": text}, "intermediate": ["s"]} | more
            for text, more in (
                ("T[cdiv(H, 2)]", {}),
                ("T[H - 1]", {}),
                ("int64[H]", {}),
                ("T[H]", {"optional": ["s"]}),
                ("T[H // max(n, 1)]", {"when": {"s": "n > 0"}}),
            )
        ),
    ],
    "layout": [
        {},
        {"layout": {"y": [-1, -2]}},
        {"gradient": {"layout": {"x_grad": [-1, -2]}}},
        {"output": {"t": "T[2, 3]"}, "intermediate": ["t"]},
        {"output": {"t": "T[2, 3]"}, "intermediate": ["t"], "layout": {"t": [-1, -2]}},
    ],
    "random": [
        {},
        {"random": "n > 1"},
        {"random": "n > 0"},
        {"random": "p > 0", "args": {"p": "float = 0"}},
        {"random": "p > 0 or n > 1", "args": {"p": "float = 0"}},
    ],
    "saves": [{"gradient": {"saves": names}} for names in (["w"], ["x", "w"], ["w", "x"], ["y"])],
    "grads": [
        {},
        {"gradient": None},
        {"gradient": {"grads": ["x"]}},
        {"gradient": {"grads": {"x": "dx", "w": "w_grad"}}},
        {"gradient": {"grads": {"x": "y_grad", "w": "w_grad"}}},
        {"gradient": {"grads": ["w"]}},
    ],
    "kernels": [
        {},
        *(
            {"args": {"backend": "enum(auto, a, b) = auto"}, "kernel": kernel}
            for kernel in ({"a": "a.a", "b": "a.b"}, {"b": "a.b", "a": "a.a"})
        ),
    ],
    "formula": [
        {"compute": "y = x * w"},
        {"compute": "y = x * w * 2"},
        {"compute": "y = x + w"},
        {"compute": "y = dropout(x * w, 0.5)"},
        {"compute": "y = dropout(x * w, p)", "args": {"p": "float = 0"}},
        {"compute": "y = x * w", "op": "g", "aliases": {"f": "g"}},
    ],
    "body": [{"gradient": None}, {"compute": "y = x * w"}, {"composite": "bodies.composite"}],
}
BODY_TRAITS = ("formula", "body")
"""These hold only for some shapes and outputs, so no other trait is drawn beside them."""

ENTANGLED = [
    ("input shape", "optional shape"),
    ("input shape", "requirement"),
    ("optional shape", "output shape"),
    ("requirement", "division"),
    ("requirement", "intermediate"),
    ("requirement", "autocast"),
    ("dtypes", "second symbol"),
    ("enum", "random"),
]
"""Traits that bear on each other, and so are changed together too."""

BASE = {
    "library": "demo",
    "op": "f",
    "dtypes": {"T": FLOATS},
    "args": {"x": "T[*B, H]", "w": "T[H]", "n": "int = 1", "mode": "enum(up, down) = up"},
    "output": {"y": "T[*B, H]"},
    "kernel": "bodies.plan",
    "reference": "bodies.forward",
    "gradient": {"grads": ["x", "w"], "kernel": "bodies.plan", "reference": "bodies.backward"},
}


def versions(traits, rng, variety):
    """Libraries that differ in `traits`. `variety` is the chance that another trait is unusual."""
    changes = [*itertools.product(*map(TRAITS.get, traits))]
    while True:
        others = [
            rng.choice(choices) if rng.random() < variety else choices[0]
            for name, choices in TRAITS.items()
            if name not in (*traits, *BODY_TRAITS)
        ]
        drawn = rng.sample(changes, min(len(changes), MAX_VERSIONS))
        texts = dict.fromkeys(_declaration([*others, *change]) for change in drawn)
        found = {text: library for text in texts if (library := read(text)[0])}
        if len(found) > 1:
            return found


def _merged(entry, change):
    merged = dict(entry)
    for key, value in change.items():
        if isinstance(value, dict) and isinstance(entry.get(key), dict):
            merged[key] = entry[key] | value
        else:
            merged[key] = entry.get(key, []) + value if isinstance(value, list) else value
    return merged


def _declaration(changes):
    entry = BASE
    for change in changes:
        entry = _merged(entry, change)
    library, gradient = entry.pop("library"), entry.pop("gradient")
    for name, symbol in entry.pop("dtype of", {}).items():
        key = "args" if name in entry["args"] else "output"
        entry[key] = entry[key] | {name: re.sub(r"^\w+", symbol, entry[key][name])}
    if last := entry.pop("last symbol", None):
        entry["dtypes"] = dict(sorted(entry["dtypes"].items(), key=lambda item: item[0] == last))
    entries = [entry]
    if "compute" in entry or "composite" in entry:
        del entry["kernel"], entry["reference"]
        entry |= {"backward": "auto"} if "compute" in entry else {}
    elif gradient:
        entry["backward"] = f"{entry['op']}_grad"
        entries.append({"backward_op": entry["backward"], "forward": entry["op"], **gradient})
    for old, new in entry.pop("rename", {}).items():
        entries = json.loads(re.sub(rf"\b{old}(?=\b|_grad)", new, json.dumps(entries)))
        entries[0]["aliases"] = entries[0].get("aliases", {}) | {old: new}
    return json.dumps({"format": 1, "library": library, "ops": entries})
