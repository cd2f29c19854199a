"""The figures for a user's own footage, which has no judge."""

import json

import jax
import numpy as np
import pytest
from PIL import Image
from support import TINY, manifest_line, random_model, run, write_clip

import incantation_jax
from incantation_jax import evaluate, train
from incantation_jax.evaluation import explanation, fidelity
from incantation_jax.media import quality

COLOURS = {"Red": (220, 30, 30), "Blue": (30, 30, 220)}


def test_psnr_and_ssim_are_the_textbooks():
    rng = np.random.default_rng(0)
    true = rng.integers(40, 200, (2, 11, 11, 3), np.uint8)
    made = true + rng.integers(0, 50, true.shape, np.uint8)
    assert quality.psnr(quality.squared_error(true + 5, true)) == pytest.approx(20 * np.log10(51))
    # One window covers a frame of 11 pixels.
    weights = np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    weights, expected = np.outer(weights, weights).ravel(), []
    for x, y in zip(made[1].reshape(-1, 3).T, true[1].reshape(-1, 3).T, strict=True):
        (xx, xy), (_, yy) = np.cov(x, y, aweights=weights, ddof=0)
        a, b = np.average([x, y], 1, weights)
        above = (2 * a * b + 2.55**2) * (2 * xy + 7.65**2)
        expected.append(above / (a * a + b * b + 2.55**2) / (xx + yy + 7.65**2))
    assert quality.ssim(made, true)[1] == pytest.approx(np.mean(expected))


def test_each_horizon_is_scored_against_its_own_frame(config, monkeypatch):
    true = np.tile(np.uint8(10 * np.arange(9))[:, None, None, None], (1, 48, 96, 3))
    monkeypatch.setattr(fidelity.rollouts, "clips", lambda *_: [true[1:]])
    clips = [({"Player": ["Roll"] * 2}, true)]
    found = fidelity.against_horizon({"model": random_model(config)}, lambda: clips, 0)
    assert found["seconds"] == [0.25, 0.5]
    assert found["curves"]["model"] == {"psnr": [100, 100], "ssim": pytest.approx([1, 1])}
    frozen = found["curves"][fidelity.FROZEN]["psnr"]
    assert frozen == pytest.approx(20 * np.log10(255 / np.array([40, 80])))


@pytest.mark.parametrize("causal", [True, False])
def test_a_model_that_cannot_read_its_prompt_is_at_chance(config, causal):
    model = random_model(config, causal)
    model.params["text_in"] = jax.tree.map(lambda x: 0 * x, model.params["text_in"])
    true = np.random.default_rng(0).integers(256, size=(13, 48, 96, 3), dtype=np.uint8)
    script = {"Player": ["Roll", "Jump", ""], "Ogre": ["Slam"] * 3}
    found = explanation.explain(model, lambda: [(script, true)], 0)
    assert (found["true_is_better"], found["frames"]) == (0.5, 2)
    assert (list(found["by_entity"]), list(found["by_action"])) == (["Player"], ["Jump", "Roll"])


def write_lamp(folder):
    """A lamp that shows its order, filmed with true labels and with the opposite ones."""
    rng, lines = np.random.default_rng(0), {"true": [], "opposite": []}
    for index in range(8):
        orders = rng.choice(list(COLOURS), 13).tolist()
        frames = np.uint8([COLOURS[each] for each in orders]).repeat(4, axis=0)[3:]
        write_clip(folder / f"{index}.mp4", np.tile(frames[:, None, None], (1, 24, 24, 1)))
        for kind, flip in (("true", {}), ("opposite", {"Red": "Blue", "Blue": "Red"})):
            events = [
                (k / 4 + 1 / 16, k / 4 + 5 / 16, flip.get(a, a)) for k, a in enumerate(orders[1:])
            ]
            lines[kind].append(manifest_line(f"{index}.mp4", Lamp=events))
    for kind, each in lines.items():
        (folder / f"{kind}.jsonl").write_text("\n".join(each))


def test_short_recordings_get_the_whole_report_which_shows_control(encoder, tmp_path, capsys):
    write_lamp(tmp_path)
    settings = {"data.height": 24, "data.width": 24, "data.held_out": 0.25, "text.encoder": encoder}
    settings |= {"teacher.steps": 250, "teacher.optimizer.rate": 1e-2, "model.guess_spread": 0.25}
    settings |= {"log.every": 250, "log.checkpoint_every": 250, "evaluation.trajectory_seconds": 10}
    settings |= {"codec.block.steps": 200}
    flags = "--config", TINY, *(f"--config.{k}={v}" for k, v in settings.items()), "--stage=teacher"
    run(train, *flags, "--manifest", tmp_path / "true.jsonl", "--workdir", tmp_path / "run")
    model, out = tmp_path / "run" / "teacher_model", tmp_path / "out"
    run(evaluate, "--model", model, "--manifest", tmp_path / "true.jsonl", "--out", out)
    results = json.loads((out / "results.json").read_text())
    assert results["explanation"]["model"]["true_is_better"] > 0.9
    splits = json.loads((tmp_path / "run" / "data" / "dataset.json").read_text())["splits"]
    assert results["fidelity"]["clips"] == len(splits["held_out"])
    assert results["fidelity"]["seconds"][-1] == 3
    # Squared errors, since a frozen frame is sometimes exact, which would dominate a mean in dB.
    curves = results["fidelity"]["curves"].items()
    errors = {name: np.mean(10 ** (-np.array(each["psnr"]) / 10)) for name, each in curves}
    assert max(errors[fidelity.CODEC], errors["model"]) < errors[fidelity.FROZEN]
    assert "True prompts explain better" in capsys.readouterr().out
    assert "Was control learnt?" in (out / "report.html").read_text()
    asked = dict(parts=["explanation"], manifest=tmp_path / "opposite.jsonl")
    results = incantation_jax.score(incantation_jax.load(model), tmp_path / "opposite", **asked)
    assert results["explanation"]["model"]["true_is_better"] < 0.1


def test_prepare_says_what_the_codec_loses_and_draws_it(config, arena_data):
    loss = json.loads((arena_data / "dataset.json").read_text())["codec_loss"]
    true, made = np.split(np.asarray(Image.open(arena_data / "codec.png"))[::4, ::4], 2)
    assert true.shape == made.shape == (48, 96, 3)
    assert loss["psnr"] - 3 < quality.psnr(quality.squared_error(made, true)) < loss["psnr"] < 40
    assert 0 < loss["ssim"] < 1
