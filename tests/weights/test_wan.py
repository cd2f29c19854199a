import json
import re
import shutil
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from small_wan import (
    SMALL,
    WEIGHTS,
    small_config,
    write_checkpoint,
    write_taehv,
    write_transformer,
)
from support import (
    SAMPLES,
    manifest_line,
    metric_rows,
    needs_samples,
    normal,
    randomised,
    read_clip,
    run,
    stored_weights,
    write_clip,
)

import incantation_jax
from incantation_jax import UserError, convert, generate, plan, prepare, train
from incantation_jax.codecs import taehv
from incantation_jax.core.config import STAGES
from incantation_jax.runtime import tensor_files
from incantation_jax.weights import build, pretrained


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("wan") / "source")


@pytest.mark.parametrize(
    ("name", "transformer", "vae"),
    [("wan5b", 4_999_787_712, 704_688_668), ("wan1_3b", 1_418_996_800, 126_892_531)],
)
def test_parameter_counts_are_wans(tmp_path, name, transformer, vae):
    plan.main(["--config", name, "--json", str(tmp_path / "plan.json")])
    counts = json.loads((tmp_path / "plan.json").read_text())
    others = counts["other_parameters"]
    assert (counts["parameters"], others["vae"], others["umt5_xxl"]) == (
        transformer,
        vae,
        5_680_910_336,
    )
    assert name != "wan5b" or others["tiny_decoder"] == 9_923_532


@pytest.mark.parametrize(
    ("file", "tensor"),
    [
        (f"transformer/{WEIGHTS}", "blocks.1.attn2.to_k.weight"),
        (f"vae/{WEIGHTS}", "decoder.conv_in.weight"),
        ("text_encoder/model.safetensors", "encoder.block.1.layer.0.SelfAttention.o.weight"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen", "truncated"])
def test_a_faulty_checkpoint_is_named_and_leaves_nothing(checkpoint, tmp_path, file, tensor, fault):
    path = shutil.copytree(checkpoint, tmp_path / "source") / file
    tensors = safetensors.numpy.load_file(path)
    if fault == "missing":
        del tensors[tensor]
    elif fault == "extra":
        tensors[tensor := tensor.replace("weight", "lora")] = np.zeros(2, np.float32)
    elif fault == "misshapen":
        tensors[tensor] = tensors[tensor][1:]
    contents = safetensors.numpy.save(tensors)
    path.write_bytes(contents[:-10] if fault == "truncated" else contents)
    with pytest.raises(
        UserError, match=file + (" is cut short" if fault == "truncated" else f".* {tensor}")
    ):
        pretrained.convert(str(tmp_path / "source"), tmp_path / "out")
    assert [each.name for each in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": "FluxTransformer2DModel"}, "describes a FluxTransformer2DModel"),
        ({"image_dim": 1280}, "has image_dim = 1280"),
        ({"in_channels": 36}, "has in_channels = 36"),
    ],
)
def test_another_models_checkpoint_is_named(checkpoint, tmp_path, change, message):
    path = shutil.copytree(checkpoint, tmp_path / "source") / "transformer" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=f"transformer/config.json {message}"):
        pretrained.convert(str(tmp_path / "source"), tmp_path / "out")


def test_a_hub_id_converts_as_its_folder_does(checkpoint, tmp_path, monkeypatch):
    def download(repository, filename, **_):
        if repository != "someone/small-wan" or not (checkpoint / filename).exists():
            raise FileNotFoundError(filename)
        return str(checkpoint / filename)

    def metadata(url):
        repository, filename = re.search(r"([^/]+/[^/]+)/resolve/main/(.*)", url).groups()
        return types.SimpleNamespace(size=Path(download(repository, filename)).stat().st_size)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", metadata)
    weights = sum(path.stat().st_size for path in checkpoint.rglob("*.safetensors"))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Converting needs about"):
        # Room for the result, and not for the download beside it.
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1.5 * weights))
        pretrained.convert("someone/small-wan", tmp_path / "hub")
    assert not list(tmp_path.iterdir())
    for name, source in (("hub", "someone/small-wan"), ("local", str(checkpoint))):
        pretrained.convert(source, tmp_path / name)
    for file in ("dit.safetensors", "vae.safetensors", "text_encoder/spiece.model"):
        assert (tmp_path / "hub" / file).read_bytes() == (tmp_path / "local" / file).read_bytes()
    with pytest.raises(UserError, match="someone/else is not a folder"):
        pretrained.convert("someone/else", tmp_path / "none")


def test_converting_back_gives_the_tensors_that_came(checkpoint, tmp_path):
    pretrained.convert(str(checkpoint), tmp_path / "ours")
    params = tensor_files.load(tmp_path / "ours" / "dit.safetensors")
    write_transformer(tmp_path / "model", small_config(), params)
    run(convert, "--model", tmp_path / "model", "--out", tmp_path / "back")
    folders = checkpoint / "transformer", tmp_path / "back"
    np.testing.assert_equal(*(safetensors.numpy.load_file(each / WEIGHTS) for each in folders))
    came, back = (json.loads((each / "config.json").read_text()) for each in folders)
    assert came.items() <= back.items()
    with pytest.raises(UserError, match="arena is not a Wan transformer"):
        run(convert, "--model", "arena", "--out", tmp_path / "none")


def test_a_config_of_another_size_is_told_what_differs(checkpoint, tmp_path):
    places = {"pretrained.source": checkpoint, "pretrained.folder": tmp_path / "wan"}
    with pytest.raises(
        UserError, match=r"pretrained.json describes another .*: '--config.model.layers=2'$"
    ):
        pretrained.obtain(small_config(**places, **{"model.layers": 3}))


@pytest.mark.parametrize("name", ["wan5b", "wan1_3b"])
@pytest.mark.parametrize("tiny", [False, True])
def test_codecs_stream_one_frame_then_fours_with_a_state_of_fixed_size(name, tiny):
    config = small_config(name)
    codec = build.build_codec(config, randomised(build.abstract_codec_params(config)))
    if tiny:
        codec = taehv.WithTaehvDecoder(
            codec, randomised(taehv.get_param_shapes(config.codec)["decoder"]), jnp.float32
        )
    size, latent = 2 * config.codec.stride, normal(0, 1, 2, 2, 4)
    first_state, first = jax.eval_shape(codec.decode, None, latent)
    later_state, later = jax.eval_shape(codec.decode, first_state, latent)
    assert (first.shape, later.shape) == ((1, 1, size, size, 3), (1, 4, size, size, 3))
    assert first_state == later_state
    first_state, _ = jax.eval_shape(codec.encode, None, first)
    later_state, again = jax.eval_shape(codec.encode, first_state, later)
    assert (first_state, again.shape) == (later_state, latent.shape)


def test_adapters_on_wan_go_through_every_stage_and_leave_the_rest_as_it_was(checkpoint, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(9, 32, 64, 3), dtype=np.uint8)
    clip = write_clip(tmp_path / "clip.mp4", frames)
    (tmp_path / "m.jsonl").write_text(manifest_line(clip.name, Player=[(0, 0.6, "Roll")]))
    settings = SMALL | {"pretrained.folder": tmp_path / "wan", "pretrained.source": checkpoint}
    settings |= {"data.height": 32, "data.width": 64, "adapters.rank": 2, "log.sample_every": 0}
    settings |= {"teacher.low_resolution.steps": 0, "self_forcing.critic_steps": 1}
    settings |= {f"{stage}.{name}": 1 for stage in STAGES for name in ("batch", "steps")}
    incantation_jax.fit(
        "wan5b_lora", tmp_path / "run", settings=settings, manifest=tmp_path / "m.jsonl"
    )
    start, tuned = (tensor_files.flat(stored_weights(tmp_path / n)) for n in ("wan", "run/model"))
    moved = {name for name in start if (start[name] != tuned[name]).any()}
    assert moved == {name for name in start if name.startswith("blocks/") and "kernel" in name}


@pytest.mark.slow
@needs_samples
def test_the_authors_clip_goes_from_a_wan_checkpoint_to_video(checkpoint, tmp_path):
    settings = SMALL | {
        "pretrained.folder": tmp_path / "wan",
        "pretrained.source": "",
        "data.height": 32,
        "data.width": 64,
        "teacher.low_resolution.height": 32,
        "teacher.low_resolution.width": 32,
        "sampling.teacher_steps": 2,
        "log.sample_every": 0,
        **{f"{stage}.batch": 1 for stage in ("teacher", "ode_init", "self_forcing")},
        **{f"{stage}.steps": 2 for stage in ("teacher.low_resolution", "teacher", "ode_init")},
        "self_forcing.steps": 5,
    }
    flags = ["--config", "wan5b", *(f"--config.{name}={value}" for name, value in settings.items())]
    run(convert, "--source", checkpoint, "--out", tmp_path / "wan")
    run(prepare, *flags, "--manifest", SAMPLES / "captions.jsonl", "--out", tmp_path / "data")
    run(train, *flags, "--data", tmp_path / "data", "--workdir", tmp_path / "run")
    stages = [row["stage"] for row in metric_rows(tmp_path / "run")]
    assert stages == ["teacher_low_resolution", "teacher", "ode_init", "self_forcing"]
    start, tuned = (
        tensor_files.load(tmp_path / "wan" / "dit.safetensors"),
        stored_weights(tmp_path / "run" / "model"),
    )
    assert (
        0
        < max(jax.tree.leaves(jax.tree.map(lambda a, b: jnp.abs(a - b).max(), start, tuned)))
        < 1e-3
    )

    tiny = write_taehv(tmp_path / "taew.safetensors", small_config().codec)
    variants = {
        name: [f"--config.sampling.precision={name}"] for name in ("float32", "bf16", "fp8", "int8")
    }
    inputs = "--script", SAMPLES / "captions.jsonl", "--start", next(SAMPLES.glob("*.mp4"))
    clips = {}
    for name, more in (variants | {"tiny": ["--tiny-decoder", tiny]}).items():
        out = tmp_path / f"{name}.mp4"
        run(generate, "--model", tmp_path / "run", *inputs, "--seconds", 1, "--out", out, *more)
        clips[name] = read_clip(out).astype(int)
    assert {clip.shape for clip in clips.values()} == {(17, 384, 768, 3)}
    gaps = {name: np.abs(clip - clips["float32"]).mean() for name, clip in clips.items()}
    assert all(0 < gaps[name] < gaps["tiny"] / 2 for name in ("bf16", "fp8", "int8")), gaps

    pretrained.convert(str(write_checkpoint(tmp_path / "other", seed=1)), tmp_path / "other_wan")
    other = f"--config.pretrained.folder={tmp_path / 'other_wan'}"
    with pytest.raises(UserError, match="made with another codec"):
        run(train, *flags, other, "--data", tmp_path / "data", "--workdir", tmp_path / "run2")
