"""Wan in the diffusers layout: what its configs say, and which of its tensors is which of ours."""

from collections.abc import Mapping
from typing import Any

import einops
import numpy as np

from incantation_jax.codecs import wan_vae
from incantation_jax.core.errors import UserError
from incantation_jax.nn import dit
from incantation_jax.runtime import tensor_files
from incantation_jax.runtime.foreign import Piece, Shape, Source, torch_piece

Pieces = dict[str, list[Piece]]
"""For each of our arrays, its one tensor, or one for each layer."""

WEIGHTS = "diffusion_pytorch_model.safetensors"
_DIT_CLASS = "WanTransformer3DModel"
# What every Wan transformer has, in their words and in ours.
_THEIR_FIXED = dict(
    patch_size=[1, 2, 2],
    qk_norm="rms_norm_across_heads",
    cross_attn_norm=True,
    eps=1e-6,
    image_dim=None,
)
_OUR_FIXED = dict(patch=2, text_length=512, rope_theta=10_000.0, guess_spread=0.0)
_MODULES = {
    "time_in": "condition_embedder.time_embedder.linear_1",
    "time_out": "condition_embedder.time_embedder.linear_2",
    "modulation": "condition_embedder.time_proj",
    "text_in/up": "condition_embedder.text_embedder.linear_1",
    "text_in/down": "condition_embedder.text_embedder.linear_2",
    "patch_in": "patch_embedding",
    "head": "proj_out",
}
_ATTENTION = dict(
    query="to_q", key="to_k", value="to_v", out="to_out.0", query_norm="norm_q", key_norm="norm_k"
)
_BLOCK_MODULES = {
    **{f"self_attention/{ours}": f"attn1.{theirs}" for ours, theirs in _ATTENTION.items()},
    **{f"cross_attention/{ours}": f"attn2.{theirs}" for ours, theirs in _ATTENTION.items()},
    "cross_norm": "norm2",
    "ffn/up": "ffn.net.0.proj",
    "ffn/down": "ffn.net.2",
}


def _read_config(
    source: Source, filename: str, kind: str, required: tuple[str, ...], fixed: Mapping[str, Any]
) -> dict[str, Any]:
    """A part's config, if it is of this `kind` and has the `fixed` settings that we implement."""
    config, path = source.json(filename), source.file(filename)
    if config.get("_class_name") != kind:
        raise UserError(f"{path} describes a {config.get('_class_name')}, not a {kind}.")
    if missing := [name for name in required if name not in config]:
        raise UserError(f"{path} lacks {missing[0]}.")
    for name, value in fixed.items():
        if config.get(name, value) != value:
            raise UserError(
                f"{path} has {name} = {config[name]!r}, and only {value!r} is supported."
            )
    return config


def read_vae_config(source: Source) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Our `codec` settings, and the statistics that normalise the latents."""
    statistics = ("latents_mean", "latents_std")
    config = _read_config(
        source,
        filename := "vae/config.json",
        "AutoencoderKLWan",
        ("base_dim", "z_dim", "dim_mult", "num_res_blocks", *statistics),
        {"attn_scales": [], "temperal_downsample": [time > 1 for time in wan_vae.TIME_FACTORS]},
    )
    if any(len(config[name]) != config["z_dim"] for name in statistics):
        raise UserError(
            f"{source.file(filename)}: {' and '.join(statistics)} need z_dim values each."
        )
    sizes = dict(
        width=config["base_dim"],
        decoder_width=config.get("decoder_base_dim") or config["base_dim"],
        multipliers=tuple(config["dim_mult"]),
        depth=config["num_res_blocks"],
        residual=config.get("is_residual", False),
    )
    codec = dict(
        kind="wan", stride=8 * (config.get("patch_size") or 1), channels=config["z_dim"], wan=sizes
    )
    return codec, {name: np.array(config[name], np.float32) for name in statistics}


def read_dit_config(source: Source, channels: int, text_dim: int) -> dict[str, Any]:
    """Our `model` settings, for a transformer that fits the VAE and the text encoder beside it."""
    config = _read_config(
        source,
        "transformer/config.json",
        _DIT_CLASS,
        ("num_attention_heads", "attention_head_dim", "ffn_dim", "num_layers", "freq_dim"),
        dict(in_channels=channels, text_dim=text_dim, **_THEIR_FIXED),
    )
    return dict(
        width=config["num_attention_heads"] * config["attention_head_dim"],
        ffn=config["ffn_dim"],
        heads=config["num_attention_heads"],
        layers=config["num_layers"],
        time_features=config["freq_dim"],
        text_dim=text_dim,
        **_OUR_FIXED,
    )


def departures(spec: dit.DiTSpec) -> list[str]:
    """Names the settings in which a network of ours is not Wan's."""
    fixed = _OUR_FIXED | {"bound": False, "id_table": False, "patch_height": 0}
    return [name for name, value in fixed.items() if getattr(spec, name) != value]


def dit_config(spec: dit.DiTSpec) -> dict[str, Any]:
    """It is the inverse of `read_dit_config`."""
    return dict(
        _class_name=_DIT_CLASS,
        num_attention_heads=spec.heads,
        attention_head_dim=spec.width // spec.heads,
        ffn_dim=spec.ffn,
        num_layers=spec.layers,
        freq_dim=spec.time_features,
        in_channels=spec.channels,
        out_channels=spec.channels,
        text_dim=spec.text_dim,
        **_THEIR_FIXED,
    )


def _table(name: str, shape: Shape) -> Piece:
    return Piece(name, (1, *shape), lambda tensor: tensor[0])


def _dit_pieces(spec: dit.DiTSpec, ours: str, shape: Shape) -> list[Piece]:
    module, _, leaf = ours.rpartition("/")
    if ours == "head_modulation":
        return [_table("scale_shift_table", shape)]
    if ours == "patch_in/kernel":
        window = (spec.width, spec.channels, 1, spec.patch, spec.patch)
        pattern = "width c 1 p q -> (p q c) width"
        return [Piece("patch_embedding.weight", window, lambda t: einops.rearrange(t, pattern))]
    if ours == "blocks/modulation":
        return [_table(f"blocks.{i}.scale_shift_table", shape[1:]) for i in range(spec.layers)]
    if module.startswith("blocks/"):
        theirs = _BLOCK_MODULES[module.removeprefix("blocks/")]
        return [torch_piece(f"blocks.{i}.{theirs}", leaf, shape[1:]) for i in range(spec.layers)]
    return [torch_piece(_MODULES[module], leaf, shape)]


def dit_pieces(spec: dit.DiTSpec, arrays: tensor_files.Listing) -> Pieces:
    return {ours: _dit_pieces(spec, ours, array.shape) for ours, array in arrays.items()}


def _vae_piece(ours: str, shape: Shape) -> Piece:
    module, _, leaf = ours.replace("/", ".").rpartition(".")
    if leaf == "gamma":
        extents = (1, 1) if "attentions" in module else (1, 1, 1)
        return Piece(f"{module}.gamma", (*shape, *extents), np.ravel)
    return torch_piece(module, leaf, shape)


def vae_pieces(arrays: tensor_files.Listing) -> Pieces:
    """Maps all but the latents' statistics, which are in the config."""
    return {ours: [_vae_piece(ours, array.shape)] for ours, array in arrays.items() if "/" in ours}
