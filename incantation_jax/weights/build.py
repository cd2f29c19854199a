"""From a config to the networks that it describes."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from incantation_jax.codecs import taehv, wan_vae
from incantation_jax.codecs.block_codec import BlockCodec
from incantation_jax.codecs.codec import Codec
from incantation_jax.core import outside
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings
from incantation_jax.media.timeline import Prompt
from incantation_jax.method.backbone import Backbone
from incantation_jax.method.context import ContextSpec
from incantation_jax.method.sampler import Sampler, Student
from incantation_jax.method.teacher_sampler import Teacher
from incantation_jax.nn import dit, layer_stack, lora
from incantation_jax.nn.block import Block
from incantation_jax.nn.kernels import KERNELS
from incantation_jax.nn.linear import Linear, Mixed, MixedOnCpu
from incantation_jax.runtime import tensor_files
from incantation_jax.runtime.target import PLAIN, Target
from incantation_jax.text.action_id import ActionIdConditioner
from incantation_jax.text.conditioner import (
    FILE,
    Conditioner,
    LanguageConditioner,
    count_table_tokens,
    is_alike,
    other_encoder,
    save_conditioner,
)
from incantation_jax.text.encoder import TextEncoder
from incantation_jax.text.feature_table import FeatureTable, get_feature_bytes
from incantation_jax.weights import model_folder


def dit_spec(config: Settings) -> dit.DiTSpec:
    return dit.DiTSpec(
        **config.model.to_dict(),
        channels=config.codec.channels,
        bound=config.text.scope == "bound",
        id_table=config.text.conditioner == "action_id_trainable",
    )


def abstract_params(config: Settings) -> dit.Params:
    return dit.abstract_params(dit_spec(config))


def build_backbone(config: Settings, target: Target = PLAIN) -> Backbone:
    """The network over weights as they are stored and trained."""
    layers = layer_stack.Unrolled() if config.model.unroll else layer_stack.Scanned()
    kernel, ablation = KERNELS[target.attention], config.ablation
    network = dit.DiT(
        dit_spec(config), Block(config.model.heads, Linear(target.dtype), kernel), layers
    )
    # By name, since in a config file's ConfigDict `ablation.keys` is a method.
    stale = ablation.to_dict()["keys"] == "rotated"
    context = ContextSpec(**config.context.to_dict(), stale=stale)
    return Backbone(network, context, ablation.history == "causal", ablation.text_on == "all")


def training_backbone(config: Settings, target: Target) -> Backbone:
    """The same network with the products that training wants. With adapters, it takes both."""
    plain = build_backbone(config, target)
    linear = Linear() if target.dtype == jnp.float32 else Mixed(target.dtype)
    if config.mesh.cpu_bf16 and target.platform == "cpu":
        linear = MixedOnCpu()
    if config.adapters.rank:
        linear = lora.Adapted(target.dtype, linear)
    block = dataclasses.replace(plain.dit.block, linear=linear)
    return dataclasses.replace(plain, dit=plain.dit.clone(block=block))


def build_sampler(config: Settings, backbone: Backbone, causal: bool) -> Sampler:
    if causal:
        return build_student(config, backbone)
    sampling, shape = config.sampling, latent_shape(config)
    return Teacher(backbone, shape, sampling.teacher_steps, sampling.shift, sampling.guidance)


def build_student(config: Settings, backbone: Backbone) -> Student:
    sampling = config.sampling
    # A command buffer holds a whole frame only if it has no loop, but many steps compile slowly.
    steps = sampling.student_steps
    return Student(backbone, latent_shape(config), steps, sampling.shift, unroll=steps <= 4)


def _outside_conditioner(config: Settings, maker: str, given: Any) -> Conditioner:
    name = config.text.conditioner
    kind, what = outside.imported(name, "text.conditioner"), f"text.conditioner, {name},"
    outside.require_concrete(kind, Conditioner, what)
    for method, argument in (("fit", "prompts"), ("from_arrays", "arrays")):
        outside.require_call(
            getattr(kind, method, None), ["settings", argument], f"{what} {method}"
        )
    made: Conditioner = outside.shaped(getattr(kind, maker)(config.text, given), Conditioner, what)
    return made


def _check_encoder_width(config: Settings) -> None:
    if (width := TextEncoder(config.text.encoder, 1).spec.width) != config.model.text_dim:
        raise UserError(
            f"model.text_dim is {config.model.text_dim}, "
            f"but {config.text.encoder} has width {width}."
        )


def fit_conditioner(
    config: Settings, prompts: Sequence[Prompt], directory: Path | None = None
) -> Conditioner:
    """Fits the configured conditioner to `prompts`, and saves it in `directory` if one is given."""
    if config.text.conditioner == "language":
        _check_encoder_width(config)
        start = model_folder.to_fine_tune(config)
        normalization = FeatureTable(start / FILE).normalization if start else None
        return LanguageConditioner.fit(config.text, prompts, directory, normalization)
    if outside.is_outside(config.text.conditioner):
        conditioner = _outside_conditioner(config, "fit", prompts)
    else:
        if config.text.conditioner != "action_id":
            _check_encoder_width(config)
        conditioner = ActionIdConditioner.fit(config.text, prompts, config.model.text_dim)
    if directory:
        save_conditioner(conditioner, directory)
    return conditioner


def count_text_table_bytes(config: Settings, prompts: Sequence[Prompt]) -> int:
    """Returns the bytes of the features of `prompts`, using only the tokenizer.

    It is 0 for the conditioners that store no features by prompt.
    """
    if config.text.conditioner != "language":
        return 0
    token_count = sum(count_table_tokens(config.text, prompts).values())
    return get_feature_bytes(token_count, config.model.text_dim)


def load_conditioner(config: Settings, folder: Path) -> Conditioner:
    if outside.is_outside(config.text.conditioner):
        arrays = tensor_files.flat(tensor_files.load(folder / FILE))
        conditioner = _outside_conditioner(config, "from_arrays", arrays)
    else:
        kind = LanguageConditioner if config.text.conditioner == "language" else ActionIdConditioner
        conditioner = kind.load(config.text, folder)
    if (width := conditioner(()).shape[1]) != config.model.text_dim:
        raise UserError(f"{folder / FILE} has a width of {width}, which is not model.text_dim.")
    return conditioner


def require_same_encoder(config: Settings, then: Conditioner, prompts: Sequence[Prompt]) -> None:
    """Refuses a text.encoder that is not the one from which `then` was fitted to `prompts`."""
    if isinstance(then, LanguageConditioner):
        then.checked_encoder()
    elif isinstance(then, ActionIdConditioner):
        old, new = (each.arrays()["table"] for each in (then, fit_conditioner(config, prompts)))
        if not is_alike(new, old):
            raise other_encoder(config.text)


def vae_spec(codec: Mapping[str, Any]) -> wan_vae.VaeSpec:
    sizes = {**codec["wan"], "multipliers": tuple(codec["wan"]["multipliers"])}
    return wan_vae.VaeSpec(codec["stride"], codec["channels"], **sizes)


def build_codec(config: Settings, params: dict[str, Any], target: Target = PLAIN) -> Codec:
    if config.codec.kind == "wan":
        return wan_vae.WanCodec(
            jax.device_put(params), vae_spec(config.codec.to_dict()), target.dtype
        )
    widened = jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), params)
    if config.codec.kind == "taehv":
        return taehv.TaehvCodec(widened, target.dtype)
    return BlockCodec(widened, config.codec.stride)


def abstract_codec_params(config: Settings, stored: Collection[str] = ()) -> dict[str, Any]:
    """Returns the codec's parameter shapes. The `stored` tensor names select TAEHV's variant."""
    codec = config.codec
    if codec.kind == "taehv":
        decoder = tensor_files.nested(dict.fromkeys(stored)).get("decoder") or {}
        return taehv.get_param_shapes(codec, taehv.is_super_decoder(decoder))
    if codec.kind == "wan":
        return wan_vae.abstract_params(vae_spec(codec.to_dict()))
    sizes = codec.stride, codec.channels, codec.block.hidden, codec.block.encoder
    return dict(jax.eval_shape(lambda: BlockCodec.untrained(jax.random.key(0), *sizes).params))


def frame_size(config: Settings) -> tuple[int, int]:
    return config.data.height, config.data.width


def latent_shape(config: Settings, size: tuple[int, int] | None = None) -> tuple[int, int, int]:
    (height, width), stride = size or frame_size(config), config.codec.stride
    return height // stride, width // stride, config.codec.channels


def frame_tokens(config: Settings) -> int:
    return math.prod(dit_spec(config).grid(*latent_shape(config)[:2]))
