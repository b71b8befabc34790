"""The declaration, the choice of kernel, and what the plans compile and allocate."""

import inspect

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import opweld
from opweld import Meta
from opweld.runtime.cuda import cache, nvrtc
from opweld.runtime.cuda.variant import unit_of
from opweld.testing import planning
from support.attention import OP, arguments
from support.attention_targets import needs_nvrtc
from support.backends import Emulated
from support.planning import A100, H100, RTX_3090


def plans(device=H100, heads=(2, 8), L=1024, S=None, D=64, dtype="bfloat16", **more):
    key = Meta((*more.pop("key_heads", heads), S or L, D), dtype)
    given = {"query": Meta((*heads, L, D), dtype), "key": key, "value": key, **more}
    return list(planning.plans(OP, given, device, needs=["query", "key", "value"]))


def explained(device=H100, **options):
    backend = Emulated(device)
    return opweld.explain(OP, **backend.arrays(arguments(**options)))


def test_signature():
    parameters = inspect.signature(OP).parameters.values()
    assert str(
        inspect.Signature(
            [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        )
    ) == (
        "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, "
        "enable_gqa=False, causal_align='top_left', backend='auto', deterministic=False, "
        "window=None, softcap=None, sinks=None, return_lse=False, generator=None)"
    )


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            {"heads": (2, 4), "key_heads": (2, 2)},
            ValueError,
            r"or `enable_gqa=True` to share .* `key` of shape \[2, 2, .* `query` of shape \[2, 4, ",
        ),
        (
            {"heads": (4,), "key_heads": (3,), "enable_gqa": True},
            ValueError,
            r"in `key` that divides the number in `query`, .* `key` of shape \[3, ",
        ),
        ({"heads": (4,), "key_heads": (0,), "enable_gqa": True}, ValueError, "that divides"),
        ({"heads": (2, 2), "key_heads": (3, 2)}, ValueError, "`key`.*do not broadcast"),
        ({"mask": ("bool", (3, 40, 56))}, ValueError, "`attn_mask` must broadcast"),
        ({"mask": ("float64", (40, 56))}, TypeError, "`attn_mask` must have dtype"),
        ({"window": (1,)}, ValueError, r"a `window` of \(left, right\), each -1 or more"),
        ({"window": (-2, 0)}, ValueError, "each -1 or more"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"heads": (2, 1), "key_heads": (2, 3), "sinks": "float32"}, ValueError, "for each head"),
        ({"backend": "flash"}, ValueError, "'flash' cannot serve this call: .* host memory"),
    ],
)
def test_a_wrong_call_names_its_cause(options, error, words):
    with pytest.raises(error, match=words):
        OP(**arguments(**options))


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_causal_bias_of_pytorch_is_not_read_as_a_mask(bias, device):
    query, key, mask = (
        torch.ones(2, 5, 8, device=device),
        torch.ones(2, 7, 8, device=device),
        bias(5, 7),
    )
    OP(query, key, key, torch.zeros(mask.shape, device=device))
    with pytest.raises(TypeError, match="`attn_mask`: a CausalBias holds no mask; pass `is_causal"):
        OP(query, key, key, mask)


def test_a_gradient_with_too_many_axes_to_index_is_refused():
    with pytest.raises(ValueError, match="broadcast cuts the leading axes"):
        plans(heads=(2, 2, 2, 4), key_heads=(2, 1, 2, 2), enable_gqa=True)


@pytest.mark.parametrize("backend", ["hopper", "flash"])
def test_one_key_head_still_fills_the_gpu_in_the_backward(backend):
    _, backward = plans(heads=(1, 32), key_heads=(1, 1), L=2048, D=128, backend=backend)
    (main,) = (launch for launch in backward.plan.launches if launch.function == "key_gradients")
    assert main.blocks >= H100.multiprocessors


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ({"heads": (32, 16), "L": 512}, True),
        ({"heads": (32, 16), "L": 512, "deterministic": True}, True),
        ({"heads": (1,), "L": 4096, "S": 77}, True),
        ({"heads": (32, 16), "L": 512, "D": 128}, False),
        ({"heads": (32, 16), "L": 128, "S": 513}, False),
        ({"heads": (1, 16), "L": 512}, False),
        ({"heads": (32, 16), "key_heads": (32, 4), "enable_gqa": True, "L": 128}, False),
    ],
)
def test_hopper_keeps_no_sums_for_each_head_where_keys_are_few(options, whole):
    _, backward = plans(**options)
    assert backward.call.attributes["backend"] == "hopper"
    assert any("whole heads" in note for note in backward.plan.notes) == whole
    sums = 4 * np.prod(backward.call.inputs["query"].shape)
    assert (backward.plan.scratch_bytes < sums / 2) == whole


@pytest.mark.parametrize("options", [{"D": 136}, {"D": 256}, {"deterministic": True}])
def test_hopper_keeps_no_sums_in_two_passes(options):
    _, backward = plans(**options)
    assert backward.plan.source.name == "hopper_two_passes.cu"
    assert backward.plan.scratch_bytes < np.prod(backward.call.inputs["query"].shape)


def test_the_reference_stands_in_for_the_last_kernel():
    np.testing.assert_array_equal(OP(**arguments(backend="math")), OP(**arguments()))


@pytest.mark.parametrize(
    ("options", "kernel", "reason"),
    [
        ({}, "hopper", "`flash` was passed over: an earlier kernel serves"),
        ({"device": A100}, "flash", "`hopper` was passed over: it needs compute capability 9.0"),
        ({"D": 256}, "hopper", "tiles of 128 queries and 64 keys"),
        ({"D": 192, "Dv": 128}, "hopper", "tiles of 128 queries and 128 keys"),
        ({"D": 20}, "math", "`flash` was passed over: it takes head sizes"),
        ({"D": 264}, "math", "up to 256, not 264"),
        ({"dtype": "float32"}, "flash", "`hopper` was passed over: it takes float16 and bfloat16"),
        ({"dtype": "float32", "D": 256, "device": RTX_3090}, "math", "do not fit in shared memory"),
        ({"dtype": "float64"}, "math", "it takes float16, bfloat16 and float32, not float64"),
        ({"heads": (1,), "key_heads": (2,)}, "math", "`query` is broadcast"),
        ({"backend": "flash"}, "flash", "`hopper` was passed over: `backend` is 'flash'"),
        ({"L": 1, "S": 4096}, "flash", "the keys are split among"),
        ({"backend": "flash", "S": 384}, "flash", "tiles of 64 queries and 64 keys"),
        ({"backend": "flash", "S": 385}, "flash", "tiles of 128 queries and 128 keys"),
        ({"L": 32}, "flash", "`hopper` was passed over: its tiles are too tall"),
    ],
)
def test_explain_says_which_kernel_and_why_not_the_others(options, kernel, reason):
    explanation = explained(**options)
    assert explanation.kernel == kernel
    assert reason in explanation


def test_a_named_kernel_that_cannot_serve_says_why():
    with pytest.raises(ValueError, match=r"backend 'flash' cannot serve this call: .* not float64"):
        explained(dtype="float64", backend="flash")


@pytest.mark.parametrize("backend", ["hopper", "flash", "math"])
def test_sizes_stay_out_of_what_is_compiled(backend):
    def units(B, L, S):
        mask = Meta((B, 1, 1, S), "bool")
        found = plans(heads=(B, 64), L=L, S=S, D=128, attn_mask=mask, backend=backend)
        return [unit_of(planned) for planned in found]

    assert units(1, 1000, 333) == units(7, 4096, 8191)


def test_auto_compiles_what_naming_its_choice_would():
    assert [unit_of(plan) for plan in plans()] == [
        unit_of(plan) for plan in plans(backend="hopper")
    ]


@pytest.mark.parametrize("backend", ["hopper", "flash", "math"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_scratch_memory_is_small_beside_the_scores(backend, deterministic):
    options = {"attn_mask": Meta((16384, 16384), "bool"), "deterministic": deterministic}
    for plan in plans(heads=(1,), L=16384, backend=backend, **options):
        assert plan.plan.scratch_bytes < 3 * 16384 * 64 * 4


@pytest.mark.parametrize("backend", ["hopper", "flash", "math"])
def test_a_window_needs_no_more_scratch_memory_than_none(backend):
    def scratch(**options):
        found = plans(heads=(16,), L=131072, D=128, is_causal=True, backend=backend, **options)
        return [planned.plan.scratch_bytes for planned in found]

    assert scratch(window=(1023, 0)) == scratch()


@pytest.mark.parametrize("device", planning.ARCHITECTURES.values(), ids=planning.ARCHITECTURES)
def test_every_head_size_fits_in_shared_memory(device):
    for D in range(8, 257, 8):
        for plan in [*plans(device, D=D), *plans(device, D=D, L=1, S=999)]:
            assert plan.call.attributes["backend"] != "math"
            assert max(launch.shared_bytes for launch in plan.plan.launches) <= device.shared_bytes


@needs_nvrtc
@pytest.mark.parametrize(
    ("device", "options"),
    [
        (H100, {"backend": "hopper", "D": 128, "is_causal": True, "dropout_p": 0.1}),
        pytest.param(
            H100,
            {"heads": (132,), "L": 384, "attn_mask": Meta((384,), "bool")},
            marks=pytest.mark.slow,
        ),
        (H100, {"D": 256, "window": (100, 0), "softcap": 30.0}),
        pytest.param(
            H100, {"backend": "flash", "L": 1, "S": 8192, "D": 128}, marks=pytest.mark.slow
        ),
        (A100, {"backend": "flash", "dropout_p": 0.1, "attn_mask": Meta((1024,), "bool")}),
        pytest.param(RTX_3090, {"backend": "math", "dtype": "float32"}, marks=pytest.mark.slow),
    ],
    ids=["hopper 128", "hopper 64", "hopper 256", "decoding", "sm_80", "sm_86"],
)
def test_the_assembler_has_no_complaint(device, options):
    """It would warn of wgmma that it has serialised, or of a register limit that it ignores."""
    for plan in plans(device, **options):
        assert nvrtc.compile_unit(unit_of(plan))[1] == ""


@needs_nvrtc
def test_every_function_is_inlined():
    """From sm_100 on, one passed by its address is called, and its arrays leave the registers."""
    for plan in plans(planning.ARCHITECTURES["sm_120"], D=16):
        assert ".func" not in cache.ptx(unit_of(plan))
