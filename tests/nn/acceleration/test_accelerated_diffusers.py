"""`accelerate` on diffusers' models, and the attention processor."""

import diffusers
import pytest
import torch
from diffusers import hooks
from diffusers.models.attention_processor import AttnProcessor, JointAttnProcessor2_0

import opweld
from support.acceleration import assert_same, gradients, ops_called, shaken, twins

ATTENTION = "scaled_dot_product_attention"
HEADS = {"attention_head_dim": 8, "num_attention_heads": 2}
TEXT = {"joint_attention_dim": 12, "pooled_projection_dim": 6}


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 4), **HEADS, **TEXT
    )
    shapes = {"hidden_states": (2, 9, 4), "encoder_hidden_states": (2, 5, 12), "timestep": (2,)}
    return model, shapes | {"pooled_projections": (2, 6), "img_ids": (9, 3), "txt_ids": (5, 3)}


def sd3():
    sizes = {"sample_size": 4, "in_channels": 4, "out_channels": 4, "caption_projection_dim": 16}
    model = diffusers.SD3Transformer2DModel(
        num_layers=2, qk_norm="rms_norm", dual_attention_layers=(0,), **sizes, **HEADS, **TEXT
    )
    shapes = {"hidden_states": (2, 4, 4, 4), "encoder_hidden_states": (2, 5, 12)}
    return model, shapes | {"pooled_projections": (2, 6), "timestep": (2,)}


def dit():
    model = diffusers.DiTTransformer2DModel(sample_size=4, num_layers=1, **HEADS)
    return model, {"hidden_states": (2, 4, 4, 4), "timestep": (2,), "class_labels": (2,)}


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    shapes = {"sample": (2, 4, 4, 4), "timestep": (2,), "encoder_hidden_states": (2, 5, 12)}
    return model, shapes | {"encoder_attention_mask": (2, 5)}


def vae():
    model = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    return model, {"sample": (2, 3, 4, 4)}


OPS = {
    flux: {"adaptive_layer_norm", "fused_rms_norm", "rotary_embedding"},
    sd3: {"adaptive_layer_norm", "fused_rms_norm", "skip_layernorm"},
    dit: {"adaptive_layer_norm"},
    unet: {"fused_geglu", "skip_layernorm"},
    vae: set(),
}


def built(make, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    model, shapes = make()
    inputs = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    whole = {"class_labels", "encoder_attention_mask"} & inputs.keys()
    inputs |= {name: (inputs[name] > -0.5).long() for name in whole}
    return shaken(model).eval().to(device).to(dtype), inputs


def step(model, inputs):
    model.zero_grad()
    output = model(**inputs).sample
    output.square().mean().backward()
    return output.detach(), gradients(model)


@pytest.mark.parametrize("make", OPS)
def test_outputs_and_gradients(device, make):
    model, inputs = built(make, device)
    plain, fast = twins(model)
    with ops_called() as called:
        got = step(fast, inputs)
    assert_same(got, step(plain, inputs), 1e-4 if device == "cpu" else 2e-3)  # TF32 convolutions.
    assert called == OPS[make] | ({ATTENTION} if device == "cpu" else set())


@pytest.mark.parametrize("make", [flux, sd3])
def test_inference_in_bfloat16_is_as_near_to_float32_as_before(device, make):
    model, inputs = built(make, device, torch.bfloat16)
    with torch.no_grad(), ops_called() as called:
        before, after = (each(**inputs).sample for each in twins(model))
        exact = model.float()(**{name: x.float() for name, x in inputs.items()}).sample
    assert ATTENTION in called
    assert after.dtype == torch.bfloat16
    assert (after - exact).norm() <= 1.5 * (before - exact).norm()


def test_inference_joins_no_parts_for_a_single_blocks_last_layer(monkeypatch):
    (model, inputs), widths, cat = built(flux), [], torch.cat
    plain, fast = twins(model)

    def noted(*args, **options):
        joined = cat(*args, **options)
        widths.append(joined.shape[-1])
        return joined

    with torch.no_grad():
        want = plain(**inputs).sample
        monkeypatch.setattr(torch, "cat", noted)
        assert_same(fast(**inputs).sample, want, 1e-4)
    assert widths
    assert model.single_transformer_blocks[0].proj_out.in_features not in widths


def test_checkpointing_and_compiling_flux():
    model, inputs = built(flux)
    plain, fast = twins(model)
    with torch.no_grad():
        compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
        assert_same(compiled(**inputs).sample, plain(**inputs).sample, 1e-4)
    fast.enable_gradient_checkpointing()
    assert_same(step(fast, inputs), step(plain, inputs), 1e-4)


def test_processors_can_still_be_changed():
    model, inputs = built(unet)
    plain, fast = twins(model)
    fast.set_default_attn_processor()
    assert {*map(type, fast.attn_processors.values())} == {AttnProcessor}
    with ops_called() as called:
        assert_same(step(fast, inputs), step(plain, inputs), 1e-4)
    assert ATTENTION not in called
    assert not any("attention" in change.replaced for change in opweld.nn.changes(fast))


@pytest.mark.parametrize(
    ("make", "base"), [(unet, None), (vae, None), (sd3, JointAttnProcessor2_0())]
)
def test_the_attention_processor(make, base):
    model, inputs = built(make)
    want = model(**inputs).sample
    model.set_attn_processor(opweld.nn.attn_processor(base))
    with ops_called() as called:
        assert_same(model(**inputs).sample, want, 1e-4)
    assert called == {ATTENTION}


def test_a_processor_that_has_nothing_to_replace_is_refused():
    with pytest.raises(TypeError, match="calls PyTorch's attention"):
        opweld.nn.attn_processor(AttnProcessor())


def test_guidance_that_skips_attention_still_skips_it():
    (model, inputs), blocks = built(unet), "mid_block.attentions.0.transformer_blocks"
    inputs.pop("encoder_attention_mask", None)
    skips = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
    usual, found = model(**inputs)[0], []
    for twin in twins(model):
        hooks.apply_layer_skip(twin, hooks.LayerSkipConfig([0], fqn=blocks, **skips))
        found.append(twin(**inputs)[0])
    assert_same(*found)
    assert (found[0] - usual).abs().max() > 0.01


def test_tables_of_classes_still_know_them():
    model = opweld.nn.accelerate(built(flux)[0])
    model.enable_cache(hooks.FirstBlockCacheConfig(threshold=0.2))
    assert model.is_cache_enabled
    model = built(unet)[0]
    model.set_attn_processor(opweld.nn.attn_processor())
    model.set_default_attn_processor()
    assert {type(each) for each in model.attn_processors.values()} == {AttnProcessor}
