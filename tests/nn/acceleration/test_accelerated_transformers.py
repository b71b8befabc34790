"""`accelerate` on transformers' models, each against its untouched twin."""

import copy
import functools
import logging
import operator
import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.nn.utils import parametrize
from transformers.models.llama import modeling_llama

import opweld
from opweld.nn.acceleration.logits import Logits
from support.acceleration import assert_same, batch, gradients, ops_called, step, tiny, twins
from support.libraries import on_two_ranks

ATTENTION, HEAD, MLP = "scaled_dot_product_attention", "linear_cross_entropy", "glu_with_gradients"
DECODER = {"fused_rms_norm", "rotary_embedding", HEAD}
OPS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), DECODER | {"fused_swiglu", MLP}),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), DECODER | {"fused_geglu", MLP}),
    "phi3": DECODER | {"fused_swiglu"},
    "gpt2": {"skip_layernorm", HEAD},
    "bert": {"skip_layernorm", "fused_bias_dropout_residual_layer_norm", HEAD},
}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_loss_logits_and_gradients(device, name, padded):
    plain, fast = twins(tiny(name).to(device))
    with ops_called() as called:
        got = step(fast, batch(device, padded))
    assert_same(got, step(plain, batch(device, padded)))
    attends = device == "cpu" and plain.config._attn_implementation == "sdpa"
    assert called == OPS[name] | ({ATTENTION} if attends else set())


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gpt2", "bert"])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_near_to_float32_as_before(device, name, autocast):
    exact = tiny(name).to(device).bfloat16().float()
    errors = []
    for model in twins(copy.deepcopy(exact) if autocast else copy.deepcopy(exact).bfloat16()):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            outputs = model(**batch(device), output_hidden_states=True)
        outputs.loss.backward()
        got, want = gradients(model), step(exact, batch(device))[2]
        errors.append(sum((got[key] - want[key]).square().sum() for key in want).sqrt())
        errors.append([x.dtype for x in (outputs.loss, outputs.logits, *outputs.hidden_states)])
    assert errors[2] <= 1.5 * errors[0]
    assert errors[3] == errors[1]


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "phi3", "gpt2"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_generate(device, name, cache):
    inputs = {key: value.flip(1) for key, value in batch(device).items() if key != "labels"}
    options = {"max_new_tokens": 6, "cache_implementation": cache, "disable_compile": True}
    want, got = (
        model.eval().generate(**inputs, **options) for model in twins(tiny(name).to(device))
    )
    assert torch.equal(got, want)


def test_trainer_with_mixed_precision_and_uneven_micro_batches(tmp_path):
    rows = [
        {key: value[i] for key, value in batch(seed=s).items()} for s in range(4) for i in range(3)
    ]
    start, moves = tiny().state_dict(), {}
    for bf16 in (False, True):
        for is_fast, model in enumerate(twins(tiny())):
            options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
            options |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "bf16": bf16}
            options |= {
                "use_cpu": True,
                "save_strategy": "no",
                "report_to": [],
                "disable_tqdm": True,
            }
            arguments = transformers.TrainingArguments(tmp_path, **options)
            with ops_called() as called, reads() as read:
                transformers.Trainer(model, arguments, train_dataset=rows).train()
            assert (HEAD in called, read) == (is_fast, [])
            state = model.state_dict()
            moves[bf16, is_fast] = torch.cat([(state[k] - start[k]).flatten() for k in start])
    exact = moves[False, 0]
    assert_same(moves[False, 1], exact, 1e-6)
    assert (moves[True, 1] - exact).norm() <= 1.5 * (moves[True, 0] - exact).norm() < exact.norm()


class reads(list):
    """Notes each time that logits which waited are read."""

    def __enter__(self):
        self.read = Logits.read
        Logits.read = lambda logits: self.append(logits.shape) or self.read(logits)
        return self

    def __exit__(self, *_):
        Logits.read = self.read


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_and_modules_to_save_with_the_adapter_on_and_off(order):
    def adapted(model):
        torch.manual_seed(1)
        targets, saved = ["q_proj", "gate_proj", "lm_head"], ["post_attention_layernorm"]
        config = peft.LoraConfig(
            target_modules=targets, modules_to_save=saved, init_lora_weights=False
        )
        model = peft.get_peft_model(model, config)
        for name, parameter in model.named_parameters():
            parameter.data *= 1 + ("modules_to_save" in name)
        return model

    plain, accelerate = adapted(tiny()), opweld.nn.accelerate
    fast = accelerate(adapted(tiny())) if order == "after" else adapted(accelerate(tiny()))
    assert_same(step(fast, batch()), step(plain, batch()))
    with plain.disable_adapter(), fast.disable_adapter():
        assert_same(fast(**batch()).logits, plain(**batch()).logits)


@pytest.mark.parametrize(
    "name",
    ["mlp", "mlp.act_fn", "mlp.down_proj", "post_attention_layernorm", "self_attn", "lm_head"],
)
def test_a_hook_that_comes_later_still_runs(name):
    plain, fast = twins(tiny())
    for model in (plain, fast):
        hooked = model.get_submodule(name if name == "lm_head" else f"model.layers.1.{name}")
        hooked.register_forward_hook(
            lambda _, x, y: (y[0] * 2, y[1]) if type(y) is tuple else y * 2
        )
    assert_same(step(fast, batch()), step(plain, batch()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    plain, fast = twins(tiny())
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    fast.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same(step(fast.train(), batch()), step(plain.train(), batch()))
    assert len(calls) == 2


@pytest.mark.parametrize("frozen", ["gate_proj", "up_proj", "down_proj"])
def test_a_frozen_layer_of_an_mlp(frozen):
    plain, fast = twins(tiny())
    for model in (plain, fast):
        getattr(model.model.layers[0].mlp, frozen).requires_grad_(False)
    assert_same(step(fast, batch()), step(plain, batch()))


def test_an_mlp_keeps_two_wide_tensors_and_has_a_second_derivative():
    plain, mlp = (model.model.layers[0].mlp for model in twins(tiny()))
    x, shapes = torch.randn(5, 16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: shapes.append(t.shape) or t, lambda t: t
    ):
        y = mlp(x)
    assert shapes.count((5, 24)) == 2

    def second(y, mlp):
        (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(1e9 * grad.square().sum(), [x, *mlp.parameters()])

    torch.testing.assert_close(second(y, mlp), second(plain(x), plain), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize(
    "name", ["LlamaRMSNorm.forward", "LlamaMLP.forward", "rotate_half", "nn.Linear.forward"]
)
def test_a_patch_for_the_whole_process_still_runs(name, is_before, monkeypatch):
    plain, fast = twins(tiny())
    original = operator.attrgetter(name)(modeling_llama)
    monkeypatch.setattr(f"{modeling_llama.__name__}.{name}", lambda *args: original(*args) / 2)
    fast = twins(plain)[1] if is_before else fast
    assert_same(step(fast, batch()), step(plain, batch()))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        *(("llama", name) for name in (ATTENTION, "cross_entropy", "linear", "silu")),
        *(("bert", name) for name in ("dropout", "layer_norm")),
    ],
)
@pytest.mark.parametrize("is_before", [True, False])
def test_a_function_of_pytorch_that_is_replaced_still_runs(model, name, is_before, monkeypatch):
    own, calls = getattr(torch.nn.functional, name), []

    @functools.wraps(own)
    def halved(*args, **options):
        calls.append(name)
        return own(*args, **options) / 2

    if is_before:
        monkeypatch.setattr(torch.nn.functional, name, halved)
    plain, fast = twins(tiny(model))
    monkeypatch.setattr(torch.nn.functional, name, halved)
    assert_same(step(fast, batch()), step(plain, batch()))
    assert calls


def test_a_method_that_one_norm_overrides_still_runs():
    plain, fast = twins(tiny("gemma"))
    plain.model.norm._norm = fast.model.norm._norm = torch.tanh
    assert_same(step(fast, batch()), step(plain, batch()))


def test_parametrizing_and_scripting():
    x, identity = torch.randn(3, 4), torch.nn.Identity()
    before, after = (torch.nn.Sequential(torch.nn.LayerNorm(4)) for _ in range(2))
    want = before(x)
    parametrize.register_parametrization(before[0], "weight", identity)
    parametrize.remove_parametrizations(opweld.nn.accelerate(before)[0], "weight")
    script = getattr(torch.jit, "script", copy.deepcopy)  # PyTorch 2.16 has no TorchScript.
    scripted = script(opweld.nn.accelerate(copy.deepcopy(after)))
    parametrize.register_parametrization(opweld.nn.accelerate(after)[0], "weight", identity)
    assert_same([model(x) for model in (before, copy.deepcopy(after), scripted)], [want] * 3)


def test_torch_compile():
    plain, fast = twins(tiny(num_hidden_layers=1))
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    got = step(compiled, batch())
    assert_same((*got[:2], gradients(fast)), step(plain, batch()))


@pytest.mark.end_to_end
def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    on_two_ranks(Path(__file__).with_name("data_parallel.py"), tmp_path / "store")


def test_nothing_else_changes(tmp_path):
    model, other = tiny(tie_word_embeddings=True), tiny()
    before = {type(module): dict(vars(type(module))) for module in model.modules()}
    parameters, config = dict(model.named_parameters()), model.config.to_dict()
    assert opweld.nn.accelerate(model) is model
    classes = [id(type(module)) for module in model.modules()]
    for again in (opweld.nn.accelerate(model), copy.deepcopy(model)):
        assert [id(type(module)) for module in again.modules()] == classes
    assert all(dict(vars(cls)) == members for cls, members in before.items())
    assert all(parameters[name] is value for name, value in model.named_parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.to_dict() == config
    with ops_called() as called:
        other(**batch())
    assert not called

    pickled = pickle.dumps(model)
    model.save_pretrained(tmp_path)
    assert b"opweld" not in pickled + (tmp_path / "config.json").read_bytes()
    for loaded in (
        pickle.loads(pickled),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
    ):
        assert {id(type(module)) for module in loaded.modules()} == {*map(id, before)}
        assert_same(loaded(**batch()).logits, model(**batch()).logits.detach())


def test_it_says_what_it_replaced_and_left(caplog):
    model = tiny()
    model.set_attn_implementation("eager")
    model.model.norm.forward = model.model.norm.forward
    with caplog.at_level(logging.INFO, "opweld"):
        opweld.nn.accelerate(model)
    (line,) = caplog.messages
    replaced = "4 norm, 2 residual + norm, 2 rotary, 2 gated activation, 1 head + loss"
    assert line.startswith(f"LlamaForCausalLM: replaced {replaced}; left 15 Linear, ")
    found = {change.module: change for change in opweld.nn.changes(model)}
    assert found["model.layers.0.mlp"].replaced == ("gated activation",)
    assert "a `forward` of its own" in found["model.norm"].reason
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got str"):
        opweld.nn.accelerate("llama")
