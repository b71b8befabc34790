"""Every op, forward and backward, against PyTorch's float64 composition of it."""

import itertools

import numpy as np
import pytest

from support.backends import get
from support.cases import (
    BY_NAME,
    CASES,
    DTYPES,
    RANDOM_CASES,
    assert_gradient,
    assert_output,
    check,
    name_of,
    run,
)

every_op = pytest.mark.parametrize("case", CASES, ids=name_of)

NORMS = [
    BY_NAME["fused_bias_dropout_residual_layer_norm"],
    BY_NAME["skip_layernorm"],
    BY_NAME["fused_rms_norm"],
]
CHANGES = {
    "fill_value": [-1.5],
    "tril_fill_value": [-1.5],
    "scale": [0.3, -2.0, 0.0],
    "tril_scale_value": [0.3],
    "p": [0.0, 0.6, 1.0],
    "dropout_rate": [0.0, 0.6, 1.0],
    "training": [False],
    "unit_offset": [True],
    "approximate": ["tanh"],
    "diagonal": [0, -2, -100, 100],
    "activation": ["none", "relu", "gelu_tanh", "silu"],
    "mode": ["downscale_in_infer", "downgrade_in_infer"],
    "ln_epsilon": [0.5],
    "epsilon": [0.5],
}


@every_op
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [96, 197])
def test_dtypes(backend, case, dtype, width):
    check(backend, case, case.arguments((3, 2, 7, width), dtype))


@every_op
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [1, 3, 1025, 3584, 12288, 16383, 65537, 262144])
def test_widths(body, case, dtype, width):
    check(body, case, case.arguments((1, 3, 3, width), dtype))


@every_op
@pytest.mark.parametrize("shape", [(70001, 24), (40003, 37), (2999, 1001)])
def test_more_rows_than_the_card_holds_at_once(card, case, shape):
    check(card, case, case.arguments(shape, "float16"))


@pytest.mark.parametrize("case", [case for case in CASES if case.full != ("a",)], ids=name_of)
def test_one_axis(backend, case):
    check(backend, case, case.arguments((40,)))


@pytest.mark.parametrize(
    ("case", "absent"),
    [
        (case, absent)
        for case in CASES
        for count in range(1, len(case.optional) + 1)
        for absent in itertools.combinations(case.optional, count)
    ],
    ids=lambda value: name_of(value) or "+".join(value),
)
@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_optional_inputs(body, case, absent, rate):
    changes = dict.fromkeys(absent) | ({case.rate: rate} if case.rate else {})
    check(body, case, case.arguments((5, 9, 72), "bfloat16", **changes))


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        (case, name, value)
        for case in CASES
        for name in case.op.op.attributes
        for value in CHANGES.get(name, ())
    ],
    ids=name_of,
)
def test_each_attribute_changes_the_result(body, case, name, value):
    arguments = case.arguments((2, 6, 40))
    before, _ = check(body, case, arguments)
    after, _ = check(body, case, arguments | {name: value})
    assert not np.array_equal(before[0], after[0])


def test_no_attribute_is_left_out_of_that_test():
    attributes = {name for case in CASES for name in case.op.op.attributes}
    assert attributes - CHANGES.keys() == {"begin_norm_axis"}


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -2, -4])
@pytest.mark.parametrize("absent", [{}, {"y": None}], ids=["with y", "without y"])
def test_begin_norm_axis(backend, axis, absent):
    case = BY_NAME["skip_layernorm"]
    check(backend, case, case.arguments((2, 3, 5, 8), begin_norm_axis=axis, **absent))


@pytest.mark.parametrize("case", [c for c in RANDOM_CASES if c.rate == "dropout_rate"], ids=name_of)
@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_downscale_in_evaluation(body, case, rate):
    arguments = case.arguments(
        (4, 40), dropout_rate=rate, training=False, mode="downscale_in_infer"
    )
    check(body, case, arguments)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_activations_over_their_range(body, activation, dtype):
    x = np.linspace(-9, 9, 4096).reshape(4, -1).astype(dtype)
    check(
        body,
        BY_NAME["fused_dropout_act_bias"],
        {"x": x, "activation": activation, "dropout_rate": 0.0},
    )


@pytest.mark.parametrize("case", NORMS, ids=name_of)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [256, 197])
def test_float32_norm_weights(backend, case, dtype, width):
    arguments = case.arguments((33, width), dtype)
    for name in case.weights[-2:]:
        arguments[name] = arguments[name].astype(np.float32) * np.float32(1.001)
    check(backend, case, arguments)


@pytest.mark.parametrize("case", [case for case in CASES if case.outputs == 2], ids=name_of)
@pytest.mark.parametrize("used", [0, 1])
def test_a_gradient_through_either_output_alone(backend, case, used):
    grads = case.output_grads((3, 5, 40), "float32")
    grads[1 - used] = None
    check(backend, case, case.arguments((3, 5, 40)), grads)


@pytest.mark.parametrize(
    "mask_shape",
    [
        (),
        (1,),
        (9,),
        (5, 1),
        (4, 1, 9),
        (2, 1, 1, 1, 1, 9),
        (2, 1, 2, 1, 5, 9),
        (1, 3, 1, 4, 1, 9),
        (2, 3, 2, 4, 5, 1),
    ],
)
def test_masks_broadcast(backend, mask_shape):
    case = BY_NAME["fused_scale_mask_softmax"]
    mask = np.asarray(np.random.default_rng(3).random(mask_shape) < 0.7)
    check(backend, case, case.arguments((2, 3, 2, 4, 5, 9), "float16", mask=mask))


@every_op
@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_agree_with_the_references(gpu, case, dtype):
    arguments = case.arguments((3, 2, 7, 197), dtype)
    output_grads = case.output_grads((3, 2, 7, 197), dtype)
    outputs, grads = run(gpu, case, arguments, output_grads)
    exact = {
        k: v.astype(np.float64) if getattr(v, "dtype", None) == dtype else v
        for k, v in arguments.items()
    }
    want_outputs, want_grads = run(
        get("numpy"), case, exact, [g.astype(np.float64) for g in output_grads]
    )
    for got, want in zip(outputs, want_outputs, strict=True):
        assert_output(got, want, dtype)
    for name, want in want_grads.items():
        assert_gradient(grads[name], want, dtype, name)
