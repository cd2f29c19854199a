"""Which recordings are validation data, and that no model takes its cast from them."""

import hashlib
import json

import numpy as np
import pytest
from support import manifest_line, write_clip

from incantation_jax.core.config import settings_of
from incantation_jax.data import dataset, preparation, sources
from incantation_jax.data.dataset import HELD_OUT, TRAIN
from incantation_jax.media.provenance import Source
from incantation_jax.media.timeline import Recording
from incantation_jax.training import pipeline


def select_validation(contents, fraction=0.05, seed=0):
    """Returns the indices of the validation recordings, given each video's content."""
    digests = [hashlib.sha256(str(content).encode()).hexdigest() for content in contents]
    videos = {str(index): Source(digest=digest, stamp="") for index, digest in enumerate(digests)}
    splits = sources.split_recordings(
        [Recording(n, {}, None) for n in videos], fraction, seed, videos
    )
    return {int(recording.name) for recording in splits.get(HELD_OUT, ())}


def test_a_split_depends_on_content_and_seed_alone():
    selected = select_validation(range(2000))
    assert 70 < len(selected) < 130
    assert select_validation(range(2001)) - {2000} == selected
    assert select_validation(range(1999, -1, -1)) == {1999 - index for index in selected}
    assert select_validation([*range(2000)] * 2) == selected | {2000 + index for index in selected}
    assert select_validation(range(2000), seed=1) != selected


@pytest.mark.parametrize(
    ("contents", "fraction", "count"),
    [("ab", 1e-9, 1), ("abc", 1, 2), ("aa", 0.5, 0), ("ab", 0, 0)],
)
def test_a_short_manifest_fills_both_splits_if_it_can(contents, fraction, count):
    assert len(select_validation(contents, fraction)) == count


def test_the_cast_has_only_entities_and_actions_of_the_training_split(config, tmp_path):
    lines, rng = [], np.random.default_rng(0)
    for name in ("Ogre", "Knight"):
        write_clip(tmp_path / f"{name}.mp4", rng.integers(256, size=(9, 48, 96, 3), dtype=np.uint8))
        events = {"Player": [(0, 0.6, f"Slash {name}")], name: [(0, 0.6, "Roll")]}
        lines.append(manifest_line(f"{name}.mp4", **events))
    (tmp_path / "m.jsonl").write_text("\n".join(lines))
    preparation.prepare(config, tmp_path / "data", sources.Footage(tmp_path / "m.jsonl"))
    (episode,) = json.loads((tmp_path / "data" / "dataset.json").read_text())["splits"][TRAIN]
    name, settings = episode["entities"][1], settings_of(config)
    cast = pipeline._cast(settings, dataset.Dataset(tmp_path / "data", settings))
    assert cast.vocabulary == {"Player": [f"Slash {name}"], name: ["Roll"]}
    assert list(cast.leads) == ["Player", name]
