"""Small checkpoints in the layouts of Wan and of TAEHV."""

import json

from support import (
    write_tensors,
    write_text_encoder,
    write_tokenizer,
)

from incantation_jax.codecs import taehv, wan_vae
from incantation_jax.core.config import load_config
from incantation_jax.nn import dit
from incantation_jax.runtime import tensor_files
from incantation_jax.runtime.foreign import Source, shapes_of, torch_piece
from incantation_jax.text.cast import Cast
from incantation_jax.weights import build, model_folder, wan_layout

WEIGHTS = "diffusion_pytorch_model.safetensors"
SMALL = {
    "model.width": 24,
    "model.ffn": 32,
    "model.heads": 2,
    "model.layers": 2,
    "model.time_features": 32,
    "model.text_dim": 16,
    "codec.channels": 4,
    "codec.wan.width": 4,
    "codec.wan.decoder_width": 4,
    "codec.wan.depth": 1,
}


def write_checkpoint(folder, seed=0):
    """A small Wan 2.2 in the diffusers layout. `make parity` checks that layout itself."""
    configs = {
        "transformer": dict(
            _class_name="WanTransformer3DModel",
            **dict(num_attention_heads=2, attention_head_dim=12, ffn_dim=32, num_layers=2),
            **dict(freq_dim=32, in_channels=4, text_dim=16),
        ),
        "vae": dict(
            _class_name="AutoencoderKLWan",
            **dict(base_dim=4, z_dim=4, dim_mult=[1, 2, 4, 4], num_res_blocks=1, patch_size=2),
            **dict(is_residual=True, latents_mean=[0.1, 0, 0, 0.2], latents_std=[1, 2, 3, 4]),
        ),
    }
    for part, config in configs.items():
        (folder / part).mkdir(parents=True)
        (folder / part / "config.json").write_text(json.dumps(config))
    write_text_encoder(folder / "text_encoder", family="umt5")
    write_tokenizer(folder / "tokenizer" / "spiece.model")
    source = Source(str(folder))
    spec = dit.DiTSpec(
        **wan_layout.read_dit_config(source, 4, 16), remat="none", unroll=False, channels=4
    )
    vae = wan_vae.abstract_params(build.vae_spec(wan_layout.read_vae_config(source)[0]))
    pieces = {
        "transformer": wan_layout.dit_pieces(spec, tensor_files.flat(dit.abstract_params(spec))),
        "vae": wan_layout.vae_pieces(tensor_files.flat(vae)),
    }
    for part, by_array in pieces.items():
        shapes = shapes_of(piece for each in by_array.values() for piece in each)
        write_tensors(folder / part / WEIGHTS, shapes, seed)
    return folder


def small_config(name="wan5b", **more):
    return load_config(name, [(key, str(value)) for key, value in (SMALL | more).items()])


def write_transformer(folder, config, params):
    """As much of a model folder as converting it needs."""
    cast = Cast("", {"Player": ["Roll"]}, ["Player"], None)
    model_folder.describe(folder, model_folder.Description(config, True, cast, None))
    tensor_files.save(folder / model_folder.DIT, params)


def write_taehv(path, codec, is_super=False):
    shapes = {}
    for name, array in tensor_files.flat(taehv.get_param_shapes(codec, is_super)).items():
        part, module, leaf = name.split("/")
        shapes |= shapes_of([torch_piece(f"{part}.{module}", leaf, array.shape)])
    write_tensors(path, shapes)
    return path
