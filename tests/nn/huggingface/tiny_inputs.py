"""Inputs for a model of any type, guessed from its signature and its config."""

import inspect

import torch

LENGTH = 11
DECODER_LENGTH = 7
_AUDIO_MASKS = ["input_features_mask", "feature_attention_mask"]


def setting(config, *names, default=None):
    """The first of these settings that the config, or one inside it, has."""
    configs = [config]
    for each in configs:
        configs += [inner for name in each.sub_configs if (inner := getattr(each, name, None))]
    values = (vars(each).get(name) for name in names for each in reversed(configs))
    value = next((value for value in values if value is not None), default)
    return value[-1] if isinstance(value, list | tuple) else value


def guesses(model):
    """Batches of two that the model may take, those with the most kinds of input first."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    torch.manual_seed(0)
    text = {"input_ids": torch.randint(3, 30, (2, LENGTH))} if "input_ids" in takes else {}
    decoder = {}
    if "decoder_input_ids" in takes:
        decoder = {"decoder_input_ids": torch.randint(3, 30, (2, DECODER_LENGTH))}
    if decoder and hasattr(getattr(config, "decoder", None), "num_codebooks"):
        rows = 2 * config.decoder.num_codebooks
        decoder = {"decoder_input_ids": torch.randint(3, 30, (rows, DECODER_LENGTH))}
    if "qformer_input_ids" in takes:
        decoder["qformer_input_ids"] = torch.randint(3, 30, (2, DECODER_LENGTH))
    if "bbox" in takes and text:
        text["bbox"] = torch.randint(100, (2, LENGTH, 4)).sort().values
    if "encoder_hidden_states" in takes and setting(config, "add_cross_attention"):
        decoder = {"encoder_hidden_states": torch.randn(2, DECODER_LENGTH, config.hidden_size)}
    for kind, others in [("image", _images(config, takes)), ("audio", _sounds(config, takes))]:
        token = setting(config, f"{kind}_token_id", f"{kind}_token_index")
        for other in others:
            if not text or token is None:
                yield text | other | decoder
                continue
            for count in (16, 4, 1, 17, 8, 2):
                ids = text["input_ids"]
                ids = torch.cat([ids[:, :5], torch.full((2, count), token), ids[:, 5:]], dim=1)
                types = {name: (ids == token).long() for name in takes if "token_type_ids" in name}
                yield {"input_ids": ids} | types | other | decoder
    if text:
        yield text | decoder
    for name in ("inputs_embeds", "hidden_states"):
        if name in takes:
            yield {name: torch.randn(2, LENGTH, setting(config, "hidden_size", default=64))}
    if "past_values" in takes:
        past = setting(config, "context_length", default=32)
        yield {"past_values": torch.randn(2, past, setting(config, "num_input_channels") or 1)}
        kind = {"freq": torch.zeros(2, dtype=torch.long)} if "freq" in takes else {}
        yield {"past_values": torch.randn(2, past)} | kind


def _images(config, takes):
    config = getattr(config, "vision_config", None) or config
    patch = setting(config, "patch_size", default=16)
    channels = setting(config, "num_channels", "in_channels", default=3)
    side = min(setting(config, "image_size", default=max(4 * patch, 64)), 640)
    frames = setting(config, "num_frames", default=2)
    name = next((n for n in ("pixel_values", "pixel_values_videos") if n in takes), "hidden_states")
    for grid in {"image_grid_thw", "grid_thw"} & set(takes):
        size = channels * patch**2 * setting(config, "temporal_patch_size", default=1)
        for shape in [(32, size), (32, channels, patch, patch), (32, channels * patch**2)]:
            yield {name: torch.randn(shape), grid: torch.tensor([[1, 4, 4]] * 2)}
    patches = {name: torch.randn(2, 16, channels * patch**2)}
    if "spatial_shapes" in takes:
        seen = {"pixel_attention_mask": torch.ones(2, 16, dtype=torch.long)}
        yield patches | seen | {"spatial_shapes": torch.full((2, 2), 4)}
    for places in {"image_position_ids", "pixel_position_ids"} & set(takes):
        rows = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
        yield {name: torch.rand(2, 36, channels * patch**2), places: rows}
    if name != "hidden_states":
        sizes = {"image_sizes": torch.full((2, 2), side)} if "image_sizes" in takes else {}
        for leading in [(2,), (2, 1), (2, frames)]:
            yield {name: torch.randn(*leading, channels, side, side)} | sizes


def _sounds(config, takes):
    bins = setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    bins = bins or setting(config, "input_dim", "feature_size", "input_feat_size", default=80)
    frames = 2 * setting(config, "max_source_positions", default=32)
    if "input_features" in takes:
        for shape in [(64, bins), (bins, min(frames, 64))]:
            heard = {n: torch.ones(2, 64, dtype=torch.long) for n in _AUDIO_MASKS if n in takes}
            yield {"input_features": torch.randn(2, *shape)} | heard
    if "input_values" in takes:
        for shape in [(4000,), (1, 4000), (setting(config, "max_length", default=64), bins)]:
            yield {"input_values": torch.randn(2, *shape)}
