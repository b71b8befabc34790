"""The launch plans of the `flash` backend."""

from __future__ import annotations

from ...runtime.plan import Call, Plan


def forward(call: Call) -> Plan:
    raise NotImplementedError("attention has no `flash` kernel")


backward = forward
