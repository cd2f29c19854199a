"""Scores a model's codec, or that of a config's data folder, on held-out video of its world.

python tests/measure/codec.py MODEL [SHEET.png]
python tests/measure/codec.py CONFIG DATA [SHEET.png]

A sheet has true frames, the codec's, and under them a model's own from the same starts and orders.
"""

import sys
from pathlib import Path

import einops
import numpy as np
from PIL import Image

import incantation_jax
from incantation_jax.codecs.codec import round_trip
from incantation_jax.core.config import settings_of
from incantation_jax.data.dataset import Dataset
from incantation_jax.evaluation import protocols, rollouts
from incantation_jax.media import quality
from incantation_jax.worlds import load_world


def measure(codec, world, sheet=None, model=None, seed=1):
    """Settings were chosen on seed 0."""
    scripts, true = zip(*protocols.true_episodes(load_world(world), 20, 10, seed), strict=True)
    true = np.stack(true)
    made = np.stack([round_trip(codec, clip) for clip in true])
    squares = ((made.astype(np.float32) - true) / 255) ** 2
    # The backdrop is still, and shows in most frames at nearly every pixel.
    fighters = (true != np.median(true, axis=1, keepdims=True)).any(axis=-1)
    seams = [np.divide(*np.mean([quality.changes(c[1:]) for c in e], axis=0)) for e in (made, true)]
    print(f"PSNR {quality.psnr(squares):.1f} dB, fighters {quality.psnr(squares[fighters]):.1f}.")
    print("Seams {:.2f}, where true video's are {:.2f}.".format(*seams))
    if sheet:
        shown = [true[:8, 22], made[:8, 22]]
        if model:
            clips = rollouts.clips(model, true[:8, 0], scripts[:8], seed, 40)
            shown += [np.stack([clip[21] for clip in clips])]  # These lack the first frame.
        pattern = "kind (a b) h w c -> (a kind h 3) (b w 3) c"
        Image.fromarray(einops.repeat(np.stack(shown), pattern, a=2)).save(sheet)


if __name__ == "__main__":
    name, *rest = sys.argv[1:]
    if rest and Path(rest[0]).is_dir():
        config = settings_of(incantation_jax.load_config(name))
        measure(Dataset(Path(rest[0]), config).codec, config.data.world, *rest[1:])
    else:
        model = incantation_jax.load(name)
        measure(model.codec, model.cast.judge, *rest, model=model)
