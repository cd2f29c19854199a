"""Copies a model folder to a new one, with its large arrays in float16 to halve its size.

    python launch/ship.py MODEL OUT

It replaces nothing: saved sessions need a shipped model's name to keep its weights.
"""

import sys

import jax
import numpy as np

from incantation_jax import cli
from incantation_jax.core.paths import local_path
from incantation_jax.runtime import files, tensor_files
from incantation_jax.text import conditioner
from incantation_jax.weights import card
from incantation_jax.weights.model_folder import CODEC, DIT, OBSERVER


def main() -> None:
    source, out = map(local_path, sys.argv[1:])
    files.require_unused(out)
    with files.staged(out) as draft:
        files.copy(source, draft)
        (draft / card.FILE).unlink(missing_ok=True)  # The docs have a shipped model's card.
        for name in {DIT, CODEC, OBSERVER} & files.contents(source):
            halved = jax.tree.map(np.float16, tensor_files.load(source / name))
            tensor_files.save(draft / name, halved)
        text = tensor_files.load(source / conditioner.FILE)
        halved = text | {"features": text["features"].astype(np.float16)}
        tensor_files.save(draft / conditioner.FILE, halved)


if __name__ == "__main__":
    cli.run(main)
