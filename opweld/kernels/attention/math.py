"""The launch plans of the `math` backend."""

from __future__ import annotations

from ...runtime.plan import Call, Plan


def forward(call: Call) -> Plan:
    raise NotImplementedError("attention has no `math` kernel")


backward = forward
