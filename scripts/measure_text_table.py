"""Measures the peak memory and the disk space of the text table, at umT5's width.

    python scripts/measure_text_table.py NEW_DIRECTORY PROMPT_COUNT

A stand-in encoder returns 17 tokens of width 4096 for each prompt, so the figures exclude the
encoder's own memory. Each step runs in a new process. NEW_DIRECTORY is removed at the end.
"""

import multiprocessing
import resource
import shutil
import sys
import time
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from incantation_jax.core.config import load_config, settings_of
from incantation_jax.data.dataset import TRAIN
from incantation_jax.data.loader import ShardExamples
from incantation_jax.media.timeline import Prompt
from incantation_jax.method.context import ContextSpec
from incantation_jax.text import conditioner
from incantation_jax.text.encoder import TextEncoder
from incantation_jax.weights import build

TOKEN_COUNT, WIDTH, MODEL_COUNT = 17, 4096, 4
CONFIG = settings_of(load_config("wan5b"))
FEATURES = np.random.default_rng(0).standard_normal((TOKEN_COUNT, WIDTH), np.float32)

Step = Callable[[Path, Sequence[Prompt]], Any]


def import_modules(directory: Path, prompts: Sequence[Prompt]) -> None:
    """The baseline: this process's imports and its list of prompts."""


def fit_table(directory: Path, prompts: Sequence[Prompt]) -> None:
    with (
        mock.patch.object(TextEncoder, "spec", types.SimpleNamespace(width=WIDTH)),
        mock.patch.object(TextEncoder, "tokenize", lambda _, text: [0] * TOKEN_COUNT),
        mock.patch.object(TextEncoder, "encode", lambda _, texts, how: [+FEATURES for _ in texts]),
    ):
        build.fit_conditioner(CONFIG, prompts, directory)


def read_training_windows(directory: Path, prompts: Sequence[Prompt]) -> None:
    rng = np.random.default_rng(0)
    split = types.SimpleNamespace(
        episodes=[types.SimpleNamespace(length=92)],
        read=lambda _, frames: (np.zeros(len(frames)), rng.integers(len(prompts), size=1)),
    )
    dataset: Any = types.SimpleNamespace(splits={TRAIN: split}, prompts=prompts)
    table = build.load_conditioner(CONFIG, directory)
    examples = ShardExamples(dataset, table, ContextSpec(1, 7, 16), early_share=0.1)
    for _ in range(5000):
        examples.window(rng)


def save_models(directory: Path, prompts: Sequence[Prompt]) -> None:
    table = build.load_conditioner(CONFIG, directory)
    for index in range(MODEL_COUNT):
        conditioner.save_conditioner(table, directory / f"model_{index}")


def digest_table(directory: Path, prompts: Sequence[Prompt]) -> None:
    print(conditioner.digest_conditioner(build.load_conditioner(CONFIG, directory)))


def measure_step(step: Step, directory: Path, prompt_count: int) -> None:
    prompts = [(("Player", f"Action {i}"), ("Boss", "Roll")) for i in range(prompt_count)]
    start_time = time.perf_counter()
    step(directory, prompts)
    seconds = time.perf_counter() - start_time
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{step.__name__:<24}{peak_bytes / 1e6:8,.0f} MB peak RSS{seconds:8.1f} s", flush=True)


def main() -> None:
    directory, prompt_count = Path(sys.argv[1]), int(sys.argv[2])
    directory.mkdir()
    try:
        for step in (import_modules, fit_table, read_training_windows, save_models, digest_table):
            process = multiprocessing.get_context("fork").Process(
                target=measure_step, args=(step, directory, prompt_count)
            )
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"{step.__name__} failed.")
        sizes = {p.stat().st_ino: p.stat().st_size for p in directory.rglob(conditioner.FILE)}
        print(f"Disk, with {MODEL_COUNT} model directories: {sum(sizes.values()) / 1e9:.2f} GB")
    finally:
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
