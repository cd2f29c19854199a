"""Batches for training. The batch at step n depends on the seed and on n, and on nothing else."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import grain
import numpy as np

from incantation_jax.data.dataset import TRAIN, Dataset, Episode
from incantation_jax.data.examples import Opening
from incantation_jax.media.timeline import Prompt
from incantation_jax.method.context import ContextSpec
from incantation_jax.method.window import Window
from incantation_jax.text.conditioner import Conditioner, count_prompt_tokens, padded

_THREADS = 8  # Reading from a bucket is mostly waiting.
_LAST_STEP = 2**32
_CACHED_SENTENCES = 1024


class ShardExamples:
    """Draws examples from one split of a data set, every frame as likely as another.

    A share of them, `early_share`, comes from the starts of recordings instead: every rollout
    passes through those short histories, and long recordings hold few.
    """

    def __init__(
        self,
        dataset: Dataset,
        conditioner: Conditioner,
        context: ContextSpec,
        early_share: float,
        wordings: Mapping[str, Sequence[str]] | None = None,
        reworded: float = 0.0,
        split: str = TRAIN,
    ) -> None:
        self._split, self._prompts = dataset.splits[split], dataset.prompts
        self._context, self._early_share = context, early_share
        self._wordings, self._reworded = (wordings if wordings and reworded else {}), reworded
        self._ends = np.cumsum([episode.length - 1 for episode in self._split.episodes])
        cache = functools.lru_cache(_CACHED_SENTENCES if self._wordings else 0)
        self._features = cache(conditioner)
        self._count_tokens = cache(functools.partial(count_prompt_tokens, conditioner))
        self._tokens = max(
            sum(map(self._count_tokens, self._longest(each))) for each in self._prompts
        )

    def _pieces(self, prompt: Prompt) -> list[Prompt]:
        """Reworded sentences are read one by one, since their combinations are too many to keep."""
        return [(pair,) for pair in prompt] if self._wordings and prompt else [prompt]

    def _longest(self, prompt: Prompt) -> list[Prompt]:
        def longest(entity: str, action: str) -> tuple[str, str]:
            pairs = [(entity, phrase) for phrase in (action, *self._wordings.get(action, ()))]
            return max(pairs, key=lambda pair: self._count_tokens((pair,)))

        return self._pieces(tuple(longest(*pair) for pair in prompt) if self._wordings else prompt)

    def _episode(self, rng: np.random.Generator) -> Episode:
        return self._split.episodes[
            np.searchsorted(self._ends, rng.integers(self._ends[-1]), "right")
        ]

    def _cond(self, index: int, rng: np.random.Generator) -> np.ndarray:
        def said(action: str) -> str:
            if (others := self._wordings.get(action)) and rng.random() < self._reworded:
                return others[int(rng.integers(len(others)))]
            return action

        prompt = tuple((entity, said(action)) for entity, action in self._prompts[index])
        return padded(np.concatenate(list(map(self._features, self._pieces(prompt)))), self._tokens)

    def window(self, rng: np.random.Generator) -> Window:
        episode = self._episode(rng)
        early = rng.random() < self._early_share
        now = int(
            rng.integers(1, min(episode.length, self._context.cap + 1) if early else episode.length)
        )
        frames = self._context.window(now)
        latents, prompts = self._split.read(episode, [*frames, now])
        fields: Any = latents[:-1], frames, now, latents[-1], self._cond(prompts[-1], rng)
        return Window(*fields)

    def opening(self, length: int, rng: np.random.Generator) -> Opening:
        """Draws a first frame, with prompts from anywhere in its recording so that all are used."""
        episode = self._episode(rng)
        offset = 0 if rng.random() < self._early_share else rng.integers(episode.length - 1)
        frames = 1 + (offset + np.arange(length)) % (episode.length - 1)
        latents, prompts = self._split.read(episode, [0, *frames])
        fields: Any = latents[0], np.stack([self._cond(index, rng) for index in prompts[1:]])
        return Opening(*fields)


def batches(
    draw: Callable[[np.random.Generator], Any],
    size: int,
    rows: Sequence[int],
    seed: tuple[int, ...],
    first_step: int,
    in_memory: bool = False,
) -> Iterator[Any]:
    """This host's `rows` of each batch of `size`, from `first_step` on, read ahead."""

    def example(index: int) -> Any:
        step, place = divmod(index, len(rows))
        return draw(np.random.default_rng([*seed, step * size + rows[place]]))

    examples = grain.MapDataset.range(first_step * len(rows), _LAST_STEP * len(rows)).map(example)
    if in_memory:  # Nothing waits for a disk, so more threads would only contend.
        return iter(examples.batch(len(rows)).to_iter_dataset(grain.ReadOptions(1, 4)))
    options = grain.ReadOptions(_THREADS, prefetch_buffer_size=max(_THREADS, 2 * len(rows)))
    return iter(examples.to_iter_dataset(options).batch(len(rows)))
