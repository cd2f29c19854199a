"""TAEHV: parity with its author's vectors, its download, and its use as codec and as decoder."""

import functools
import http.server
import json
import threading

import jax
import numpy as np
import pytest
import safetensors.numpy
from small_wan import write_taehv
from support import ROOT, manifest_line, random_model, tiny_config, write_clip

import incantation_jax
from incantation_jax import UserError
from incantation_jax.codecs import taehv, taehv_weights
from incantation_jax.codecs.codec import decode_clips, encode_step, encode_stream, frame_groups
from incantation_jax.core.settings import CodecSettings
from incantation_jax.data import dataset, preparation
from incantation_jax.data.sources import Footage
from incantation_jax.runtime import files
from incantation_jax.server.shelf import Shelf
from incantation_jax.streaming import decoders
from incantation_jax.streaming.session import step_together

TRAINED = ROOT.parent / "shared" / "taehv"
WAN_2_2, WAN_2_1 = CodecSettings(kind="taehv"), CodecSettings(kind="taehv", stride=8, channels=16)
pytestmark = pytest.mark.usefixtures("optimised")  # Unoptimised convolutions are very slow.
SIZES = dict(codec__stride=16, codec__channels=48, data__height=32, data__width=32)


@pytest.mark.skipif(not TRAINED.is_dir(), reason="TAEHV's trained weights are not here")
@pytest.mark.parametrize(
    ("name", "settings"), [("taew2_2", WAN_2_2), ("taew2_2_super", WAN_2_2), ("taew2_1", WAN_2_1)]
)
def test_trained_weights_match_the_reference_vectors(name, settings):
    vectors = safetensors.numpy.load_file(TRAINED / "vectors.safetensors")
    frames, expected_latents = vectors["frames"], vectors[f"{name}.latents"]
    expected_pixels = 255 * vectors[f"{name}.decoded"].astype(np.float32)
    path = TRAINED / f"{name}.safetensors"
    assert files.digest(path) == taehv_weights._SHA256[name]
    params = taehv_weights.read_params(path, settings, ("encoder", "decoder"))
    codec, patch = taehv.TaehvCodec(params, np.float32), settings.stride // 8

    streamed_latents = np.stack(list(encode_stream(codec, frames)))
    streamed_pixels = decode_clips(codec, expected_latents[None])[0]
    video = np.concatenate(list(frame_groups(frames, codec.lookahead)))[None] / np.float32(255)
    encode = jax.jit(taehv.Encoder(patch, settings.channels).apply)
    decode = jax.jit(taehv.Decoder(patch, name.endswith("super")).apply)
    whole_latents = encode({"params": params["encoder"]}, None, video)[1][0]
    whole_video = decode({"params": params["decoder"]}, None, expected_latents[None])[1][0]
    for latents in (streamed_latents, whole_latents):
        assert np.abs(latents - expected_latents).max() < 1e-4
    for pixels in (streamed_pixels, 255 * np.clip(whole_video, 0, 1)):
        assert np.abs(pixels - expected_pixels).max() < 1


@pytest.mark.parametrize("frame_count", range(10))
def test_lookahead_keeps_the_latent_count_and_repeats_the_last_frame(frame_count):
    groups = list(frame_groups(np.arange(frame_count), lookahead=3))
    assert len(groups) == len(list(frame_groups(np.arange(frame_count))))
    indices = np.minimum(np.arange(4 * len(groups)), frame_count - 1)
    assert np.ravel(groups).tolist() == indices.tolist()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    directory = tmp_path_factory.mktemp("published")
    write_taehv(directory / "taew2_2.safetensors", WAN_2_2)
    write_taehv(directory / "taew2_2_super.safetensors", WAN_2_2, is_super=True)
    return directory


@pytest.fixture
def requests(published, tmp_path, monkeypatch):
    """Serves `published` on loopback in place of the author's repository, and logs requests."""
    paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            paths.append(self.path)

    handler = functools.partial(Handler, directory=published)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        digests = {path.stem: files.digest(path) for path in published.iterdir()}
        monkeypatch.setattr(taehv_weights, "_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(taehv_weights, "_SHA256", digests)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield paths
        server.shutdown()


def test_a_file_is_downloaded_once_and_again_if_its_cached_copy_is_corrupt(requests, published):
    path = taehv_weights.download_file(WAN_2_2)
    assert taehv_weights.download_file(WAN_2_2) == path and len(requests) == 1
    path.write_bytes(b"truncated")
    assert taehv_weights.download_file(WAN_2_2).read_bytes() == (published / path.name).read_bytes()


def test_a_download_with_another_digest_is_refused_and_not_cached(requests, tmp_path):
    taehv_weights._SHA256["taew2_2"] = "0" * 64
    with pytest.raises(UserError, match=r"arrived with SHA-256 .* codec.taehv_path"):
        taehv_weights.download_file(WAN_2_2)
    assert not list((tmp_path / "cache").rglob("*.safetensors*"))


def test_the_file_for_the_other_latent_space_is_refused(published):
    with pytest.raises(UserError, match=r"taew2_2.safetensors: decoder.1.weight has shape"):
        taehv_weights.read_params(published / "taew2_2.safetensors", WAN_2_1, ("decoder",))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(codec__kind="taehv"), "needs codec.stride 16 with codec.channels 48"),
        (dict(sampling__decoder="taehv"), "cannot decode codec.kind 'block'"),
        (dict(codec__kind="taehv", sampling__decoder="wan", **SIZES), "needs codec.kind 'wan'"),
    ],
)
def test_incompatible_codec_settings_are_refused(encoder, overrides, message):
    with pytest.raises(UserError, match=message):
        tiny_config(encoder, **overrides)


@pytest.fixture(scope="module")
def wan_directory(encoder, tmp_path_factory):
    vae = dict(codec__wan__width=4, codec__wan__decoder_width=4, codec__wan__depth=1)
    config = tiny_config(encoder, codec__kind="wan", pretrained__folder="unused", **SIZES, **vae)
    random_model(config).save(directory := tmp_path_factory.mktemp("wan") / "model")
    return directory


def get_decoder_name(model):
    return decoders.get_decoder_name(model.codec, model.config.codec)


def test_a_wan_model_streams_with_taehv_and_a_session_keeps_its_decoder(
    requests, wan_directory, tmp_path
):
    default_model = incantation_jax.load(wan_directory)
    assert get_decoder_name(default_model) == "taehv"
    sessions, expected = [], []
    for name in ("wan", "taehv_super", "taehv"):
        model = incantation_jax.load(wan_directory, settings={"sampling.decoder": name})
        assert get_decoder_name(model) == name
        (session := model.start()).step()
        session.save(tmp_path / name)
        expected.append(session.step())
        sessions.append(default_model.resume(tmp_path / name))
        if name == "wan":
            vae_digest = Shelf(tmp_path / "games", model)._mark
    assert not np.array_equal(expected[0], expected[2])
    prompts = [session.prompts[-1] for session in sessions]
    assert np.array_equal(step_together(sessions, prompts), expected)
    assert vae_digest in Shelf(tmp_path / "games", default_model)._accepted_marks
    assert sorted(requests) == ["/taew2_2.safetensors", "/taew2_2_super.safetensors"]


def test_without_a_network_only_an_explicit_taehv_is_an_error(
    requests, wan_directory, published, monkeypatch, caplog
):
    monkeypatch.setattr(taehv_weights, "_BASE_URL", "http://127.0.0.1:0")
    assert get_decoder_name(incantation_jax.load(wan_directory)) == "wan"
    assert "Decoding with Wan's VAE" in caplog.text
    with pytest.raises(UserError, match="could not be downloaded"):
        incantation_jax.load(wan_directory, settings={"sampling.decoder": "taehv"})
    local = incantation_jax.load(
        wan_directory, tiny_decoder=published / "taew2_2_super.safetensors"
    )
    assert get_decoder_name(local) == "taehv_super"


@pytest.mark.parametrize("file", ["", "taew2_2_super.safetensors"])
def test_footage_is_prepared_with_taehv_and_its_model_needs_no_other_file(
    requests, published, encoder, tmp_path, file
):
    frames = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
    write_clip(tmp_path / "clip.mp4", frames)
    (tmp_path / "m.jsonl").write_text(manifest_line(Player=[(0, 0.6, "Roll")]))
    path = file and published / file
    config = tiny_config(encoder, codec__kind="taehv", codec__taehv_path=path, **SIZES)
    preparation.prepare(config, tmp_path / "data", Footage(tmp_path / "m.jsonl"))
    data = dataset.Dataset(tmp_path / "data", (model := random_model(config)).config)
    assert [episode.length for episode in data.showcase.episodes] == [3]

    vars(model)["codec"] = data.codec
    model.save(tmp_path / "model")
    assert "taehv_path" not in json.dumps(json.loads((tmp_path / "model/model.json").read_text()))
    loaded = incantation_jax.load(tmp_path / "model")
    assert get_decoder_name(loaded) == ("taehv_super" if file else "taehv")
    assert len(requests) == (not file)
    session = loaded.start(image=frames[0])
    np.testing.assert_allclose(
        session.latent, encode_step(loaded.codec, None, frames[None, :1])[1][0], atol=1e-5
    )
    assert session.step().shape == (4, 32, 32, 3)
