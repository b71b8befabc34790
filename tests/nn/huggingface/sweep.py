"""Holds one model type to "eager", in every call and with every option that changes attention."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from unittest import mock

import tiny_inputs
import tiny_models
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import opweld

OP = "opweld.nn.huggingface.attention.scaled_dot_product_attention"

TOLERANCE = 1e-4
"""Of the largest value in an output. A wrong mask must move some output by 20 times as much."""

OPTIONS = {
    "window": {
        "sliding_window": 4,
        "sliding_window_size": 4,
        "use_sliding_window": True,
        "max_window_layers": 1,
        "local_attention": 4,
        "attention_chunk_size": 4,
    },
    "decoder": {"is_decoder": True},
    "cross-attention": {"add_cross_attention": True, "is_decoder": True},
    "shared keys": {"num_kv_shared_layers": 2},
    "bidirectional": {"use_bidirectional_attention": True},
    "bidirectional images": {"use_bidirectional_attention": "vision"},
    "no cap": {"attn_logit_softcapping": None},
    "alibi": {"alibi": True},
    "scaled by layer": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    "full attention": {"attention_type": "original_full"},
}
"""Each is tried on the configs that have its first setting, or for a window any of them."""

_ORACLES = {"seamless_m4t_v2": "sdpa"}
"""Its "eager" adds a boolean mask to the scores as ones and zeros, and so attends to padding."""


@dataclass
class Report:
    """What became of each case, by its name."""

    equal: list = field(default_factory=list)
    wrong: dict = field(default_factory=dict)
    refused: dict = field(default_factory=dict)
    skipped: dict = field(default_factory=dict)
    served: bool = False
    """Whether the model calls the op, and a wrong mask there would have been noticed."""


def sweep(model_type):
    report = Report()
    try:
        default = transformers.CONFIG_MAPPING[model_type]()
        classes = tiny_models.model_classes(model_type)
    except Exception as error:
        report.skipped["config"] = _brief(error)
        return report
    settings = _settings(default)
    for cls in classes:
        shapes = tiny_models.SHAPES
        for name, options in {"default": {}, **OPTIONS}.items():
            if name == "default" or settings & set(
                list(options)[: None if name == "window" else 1]
            ):
                shape = _compare(report, f"{cls.__name__}, {name}", cls, default, shapes, options)
                if name == "default" and shape is None:
                    break
                shapes = [shape] if name == "default" else shapes
    return report


def _settings(config):
    inner = [v for v in vars(config).values() if isinstance(v, transformers.PreTrainedConfig)]
    return set(vars(config)).union(*map(_settings, inner))


def _compare(report, case, cls, default, shapes, options):
    """Returns the shape at which "eager" could be built, if there is one."""
    problems = []
    for shape in shapes:
        try:
            config = tiny_models.shrink(default, shape, options)
            small = tiny_models.is_small(cls, config)
            with torch.device("meta"):
                if _run(report, case, tiny_models.load, cls, config, "opweld") is None:
                    return shape
            if not small:
                raise MemoryError("it stays too large")
            eager = tiny_models.build(cls, config, _ORACLES.get(config.model_type, "eager"))
            inputs = _first_that_runs(eager)
            break
        except Exception as error:
            problems.append(_brief(error))
    else:
        report.skipped[case] = "; ".join(dict.fromkeys(problems))
        return None

    ours = tiny_models.build(cls, config, "opweld")
    for name, call in _calls(eager, inputs).items():
        try:
            want = _outputs(call, eager)
        except Exception as error:
            report.skipped[f"{case}, {name}"] = _brief(error)
            continue
        got = _run(report, f"{case}, {name}", _outputs, call, ours)
        if got is None:
            continue
        if (error := _error(got, want)) > TOLERANCE:
            report.wrong[f"{case}, {name}"] = f"the error is {error:.2g}"
            continue
        report.equal.append(f"{case}, {name}")
        if name == "no mask":
            report.served |= _shows_a_wrong_mask(call, ours, want)
    return shape


def _run(report, case, function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        ours = isinstance(error, ValueError) and '"opweld" cannot serve' in str(error)
        (report.refused if ours else report.wrong)[case] = _brief(error)
        return None


def _shows_a_wrong_mask(call, model, want):
    def faulty(query, key, value, mask, dropout, causal, **options):
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).triu(1)
        return opweld.scaled_dot_product_attention(query, key, value, mask, dropout, **options)

    with mock.patch(OP, side_effect=faulty) as op:
        error = _error(_outputs(call, model, finite=False), want)
    return op.called and error > 20 * TOLERANCE


def _first_that_runs(model):
    problems = []
    for inputs in tiny_inputs.guesses(model):
        try:
            _outputs(_forward(inputs), model)
            return inputs
        except Exception as error:
            problems.append(error)
    raise problems[0] if problems else LookupError("no inputs are known for it")


def _calls(model, inputs):
    takes = inspect.signature(model.forward).parameters
    calls = {"no mask": _forward(inputs), "weights": _forward(inputs, output_attentions=True)}
    if model.config.model_type == "falcon":
        del calls["weights"]  # It tells neither its attention nor the collector, and returns None.
    calls["not causal"] = _forward(inputs, is_causal=False)
    batches = {"unpadded": inputs}
    if "attention_mask" in takes:
        sides = ["unpadded", "right", *(["left"] if "input_ids" in inputs else [])]
        batches = {side: _padded(model, inputs, side, takes) for side in sides}
        calls |= {side: _forward(batch) for side, batch in batches.items()}
        calls["no cache"] = _forward(batches["right"], use_cache=False)
        if "left" in batches:
            del batches["right"]  # Nothing is generated after padding.
    if "logits_to_keep" in takes:
        calls |= {f"last logits, {k}": _forward(v, logits_to_keep=4) for k, v in batches.items()}
    if "labels" in takes and "input_ids" in inputs:
        labels = inputs.get("decoder_input_ids", inputs["input_ids"])
        calls["training"] = _forward(inputs, labels=labels, num_items_in_batch=torch.tensor(9))
    if model.can_generate():
        for side, batch in batches.items():
            for cache in ("dynamic", "static"):
                calls[f"{cache} cache, {side}"] = _generate(batch, cache_implementation=cache)
                calls[f"{cache} cache in chunks, {side}"] = _generate(
                    batch, cache_implementation=cache, prefill_chunk_size=4
                )
    if set(inputs) == {"input_ids"} and "position_ids" in takes:
        calls["packed"] = _packed(inputs["input_ids"][:1])
    return calls


def _padded(model, inputs, side, takes):
    def mask(length):
        keep = torch.ones(2, length, dtype=torch.long)
        if side != "unpadded":
            keep[1, : length // 4 + 1] = 0
        return keep.flip(1) if side == "right" else keep

    batch = inputs | {"attention_mask": mask(next(iter(inputs.values())).shape[1])}
    if "decoder_input_ids" in inputs and "decoder_attention_mask" in takes and side == "right":
        batch["decoder_attention_mask"] = mask(tiny_inputs.DECODER_LENGTH)
    if hasattr(model.config, "canvas_length"):  # This decoder's mask covers the prompt too.
        canvas = torch.ones_like(inputs["decoder_input_ids"])
        batch["decoder_attention_mask"] = torch.cat([batch["attention_mask"], canvas], dim=1)
    if "encoder_hidden_states" in inputs:
        batch["encoder_attention_mask"] = mask(tiny_inputs.DECODER_LENGTH)
    return batch


def _forward(inputs, **more):
    def call(model):
        outputs = _tensors(model(**inputs, **more))
        keep = inputs.get("attention_mask")
        if keep is None or keep.all():
            return outputs
        if model.config.model_type.startswith("videoprism"):  # It appends a token of its own.
            keep = torch.nn.functional.pad(keep, (0, 1), value=1)
        # Padding may see no key. There the op gives zeros, and "eager" a mean of all the values.
        tokens = {k: v[keep.bool()] for k, v in outputs.items() if v.shape[:2] == keep.shape}
        may_pool_padding = tokens and not keep[:, 0].all() and "decoder_input_ids" not in inputs
        return tokens if may_pool_padding else outputs | tokens

    return call


def _generate(inputs, **more):
    if "decoder_input_ids" in inputs:
        more["decoder_start_token_id"] = 2
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "disable_compile": True, "num_beams": 1}
    return lambda model: _tensors(model.generate(**inputs, **options, **more))


def _packed(ids):
    """Two documents in a row, each of which must get what "eager" gives it alone."""
    lengths = [5, ids.shape[1] - 5]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    bounds = torch.tensor([0, 5, ids.shape[1]], dtype=torch.int32)
    packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    packing |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}

    def call(model):
        if model.config._attn_implementation == "opweld":
            return {"out": model(input_ids=ids, position_ids=positions, **packing)[0]}
        pairs = zip(ids.split(lengths, 1), positions.split(lengths, 1), strict=True)
        alone = torch.cat([model(input_ids=i, position_ids=p)[0] for i, p in pairs], 1)
        together = model(input_ids=ids, position_ids=positions, use_cache=False)[0]
        if _error({"out": together}, {"out": alone}) > TOLERANCE:
            raise NotImplementedError("the model does not keep packed documents apart")
        if not _reaches_attention(model, ids, positions, packing):
            raise NotImplementedError("the model drops `cu_seq_lens_q` before its attention")
        return {"out": alone}

    return call


def _reaches_attention(model, ids, positions, packing):
    seen = set()

    def interface(name, eager):
        return lambda *args, **kwargs: seen.update(kwargs) or eager(*args, **kwargs)

    with mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", interface):
        model(input_ids=ids, position_ids=positions, **packing)
    return "cu_seq_lens_q" in seen


def _outputs(call, model, finite=True):
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = call(model)
    if finite and (not outputs or any(each.isnan().any() for each in outputs.values())):
        raise FloatingPointError("it gives NaN, or nothing")
    return outputs


def _tensors(tree, path=""):
    if isinstance(tree, torch.Tensor):
        return {path: tree} if tree.is_floating_point() and tree.numel() else {}
    if not isinstance(tree, Mapping | list | tuple):
        return {}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {k: v for name, each in items for k, v in _tensors(each, f"{path}/{name}").items()}


def _error(got, want):
    if {k: v.shape for k, v in got.items()} != {k: v.shape for k, v in want.items()}:
        return float("inf")
    errors = [0.0]
    for name, each in want.items():
        size = each.abs().masked_fill(each.abs() > 1e30, 0).max()  # Some logits are masked.
        gap = torch.where(got[name] == each, 0, (got[name] - each).abs() / size)
        errors.append(gap.nan_to_num(float("inf")).max().item())
    return max(errors)


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
