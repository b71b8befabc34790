"""Plan an op's kernels for a card that is not there."""

from opweld.runtime.cuda.variant import unit_of
from opweld.testing import planning

H100, A100, RTX_3090 = (planning.ARCHITECTURES[name] for name in ("sm_90", "sm_80", "sm_86"))


def plans(case, arguments, device):
    return planning.plans(case.op, arguments, device)


def units(case, arguments, device):
    return [unit_of(planned) for planned in plans(case, arguments, device)]
