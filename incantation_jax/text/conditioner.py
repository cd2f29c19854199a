"""Turns a prompt into the tokens that the transformer attends to."""

import abc
import contextlib
import functools
import itertools
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from incantation_jax.core import outside
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import TextSettings
from incantation_jax.media.timeline import Prompt, prompt_text, sentences
from incantation_jax.runtime import tensor_files
from incantation_jax.text.encoder import TEXTS_PER_CHUNK, Features, TextEncoder
from incantation_jax.text.feature_table import FeatureTable, Normalization, check_ranks, write_table

FILE = "text.safetensors"
_NEW_TEXTS_KEPT = 1024
_TINY = 1e-6


class Conditioner(Protocol):
    """Turns prompts into tokens. `text.conditioner` names a class of one's own.

    That class has `fit(settings, prompts)` and `from_arrays(settings, arrays)`, which make one
    from the training prompts and from what it stored. A subclass needs only the first two methods.
    """

    @abc.abstractmethod
    def __call__(self, prompt: Prompt) -> Features:
        """Returns float32 [tokens, model.text_dim] for (entity, action) pairs, or for none."""

    @abc.abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """Returns all that a model folder should store of it."""

    def accepts(self, prompt: Prompt) -> bool:
        """Says whether it has an input for each phrase. Action-ID has none for a new one."""
        return True

    def is_ready(self, prompt: Prompt) -> bool:
        """Says whether it has the prompt's tokens without running an encoder."""
        return True

    def expect(self, prompts: Iterable[Prompt]) -> None:
        """Checks prompts that are to come, and does their slow work together."""
        return


def save_conditioner(conditioner: Conditioner, folder: Path) -> None:
    if isinstance(conditioner, LanguageConditioner):
        conditioner.table.save(folder / FILE)
    else:
        tensor_files.save(folder / FILE, conditioner.arrays())


def digest_conditioner(conditioner: Conditioner) -> str:
    if isinstance(conditioner, LanguageConditioner):
        return conditioner.table.compute_digest()
    return tensor_files.digest_of_tree(conditioner.arrays())


def count_prompt_tokens(conditioner: Conditioner, prompt: Prompt) -> int:
    """Returns `len(conditioner(prompt))`, without reading features from a table."""
    if isinstance(conditioner, LanguageConditioner):
        return conditioner.count_tokens(prompt)
    return len(conditioner(prompt))


def read_arrays(folder: Path, **axes: int) -> dict[str, np.ndarray]:
    """A conditioner's stored arrays, each with the number of `axes` that is given for it."""
    arrays = tensor_files.flat(tensor_files.load(folder / FILE))
    check_ranks(folder / FILE, arrays, axes)
    return arrays


def padded(features: Features, tokens: int) -> Features:
    """Wan pads with zeros, which the transformer reads as it does the rest of its padding."""
    if len(features) > tokens:
        raise UserError(
            f"A prompt is {len(features)} tokens long, and text.tokens allows {tokens}."
        )
    out = np.zeros((tokens, features.shape[1]), np.float32)
    out[: len(features)] = features
    return out


def texts_of(prompt: Prompt, scope: str) -> list[str]:
    """The pieces that are encoded apart: the whole prompt, each sentence, or each half of one."""
    if scope == "bound":
        return [part.rstrip(".").lower() for pair in prompt for part in pair]
    return sentences(prompt) if scope == "sentence" or not prompt else [prompt_text(prompt)]


def wordings_of(config: TextSettings) -> dict[str, list[str]]:
    """The other phrases that training may use for each action."""
    found: dict[str, list[str]] = {}
    for action, phrase in config.wordings:
        found.setdefault(action, []).append(phrase)
    return found


def encode_texts(
    encoder: TextEncoder, texts: Sequence[str], scope: str, singly: bool = False
) -> list[Features]:
    """A bound name or phrase is one token, the mean of the encoder's."""
    features = encoder.encode(texts, singly)
    return [each.mean(axis=0, keepdims=True) for each in features] if scope == "bound" else features


def count_table_tokens(config: TextSettings, prompts: Iterable[Prompt]) -> dict[str, int]:
    """Returns the sorted texts of the table for `prompts`, each with its token count."""
    prompts = list(prompts)
    if config.reworded:
        pairs, others = {pair for prompt in prompts for pair in prompt}, wordings_of(config)
        prompts += [((who, each),) for who, action in pairs for each in others.get(action, ())]
    texts = sorted({text for prompt in prompts for text in texts_of(prompt, config.scope)})
    if config.scope == "bound":
        return dict.fromkeys(texts, 1)
    encoder = TextEncoder(config.encoder, config.tokens)
    return {text: len(encoder.tokenize(text)) for text in texts}


def is_alike(now: Features, then: Features) -> bool:
    """Compares loosely, since another device's matrix products may be less precise."""
    return now.shape == then.shape and bool(np.linalg.norm(now - then) <= np.linalg.norm(then) / 10)


def other_encoder(config: TextSettings) -> UserError:
    return UserError(
        f"text.encoder, {config.encoder}, is not the encoder this model was trained with."
    )


def _check_length(prompt: Prompt, length: int, limit: int) -> None:
    if length > limit:
        text = prompt_text(prompt)
        raise UserError(f"{text!r} is {length} tokens long, and text.tokens allows {limit}.")


def prompt_checker(config: TextSettings) -> Callable[[Prompt], None]:
    """A function that refuses a prompt which cannot be encoded, with the tokenizer alone."""
    if outside.is_outside(config.conditioner):
        return lambda _: None
    tokenize = functools.cache(TextEncoder(config.encoder, config.tokens).tokenize)
    tokenize("")  # A missing tokenizer is not a prompt's fault.

    def check(prompt: Prompt) -> None:
        lengths = [len(tokenize(text)) for text in texts_of(prompt, config.scope)]
        _check_length(
            prompt, len(lengths) if config.scope == "bound" else sum(lengths), config.tokens
        )

    return check


class LanguageConditioner(Conditioner):
    """A table of the texts met in training. The encoder is loaded only for a new one."""

    def __init__(self, config: TextSettings, table: FeatureTable) -> None:
        self._config, self.table = config, table
        self._new: dict[str, Features] = {}
        self._encoding = threading.Lock()

    @classmethod
    def fit(
        cls,
        config: TextSettings,
        prompts: Iterable[Prompt],
        directory: Path | None = None,
        normalization: Normalization | None = None,
    ) -> "LanguageConditioner":
        """Encodes each distinct text once, into a table in `directory` or in a temporary file.

        Fine-tuning passes the `normalization` that its initial model was trained with.
        """
        token_counts = count_table_tokens(config, prompts)
        encoder = TextEncoder(config.encoder, config.tokens)
        features = itertools.chain.from_iterable(
            encode_texts(encoder, texts, config.scope)
            for texts in itertools.batched(token_counts, TEXTS_PER_CHUNK)
        )
        if normalization is None and not config.standardize:
            normalization = Normalization.create_identity(encoder.spec.width)
        with contextlib.ExitStack() as stack:
            directory = directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            write_table(directory / FILE, token_counts, features, encoder.spec.width, normalization)
            return cls.load(config, directory)

    @classmethod
    def load(cls, config: TextSettings, folder: Path) -> "LanguageConditioner":
        return cls(config, FeatureTable(folder / FILE))

    def arrays(self) -> dict[str, np.ndarray]:
        return self.table.get_arrays()

    def __call__(self, prompt: Prompt) -> Features:
        new_features, (mean, scale) = self._prepare_prompts([prompt]), self.table.normalization
        parts = [
            new_features[text] if text in new_features else self.table[text]
            for text in texts_of(prompt, self._config.scope)
        ]
        features = np.concatenate([np.zeros((0, len(mean)), np.float32), *parts])
        features = (features - mean) / scale
        if self._config.scope == "bound" and self._config.standardize:
            features /= np.sqrt(np.mean(features**2, axis=1, keepdims=True)) + _TINY
        return features

    def is_ready(self, prompt: Prompt) -> bool:
        texts = texts_of(prompt, self._config.scope)
        return all(text in self.table or text in self._new for text in texts)

    def expect(self, prompts: Iterable[Prompt]) -> None:
        self._prepare_prompts(prompts)

    def count_tokens(self, prompt: Prompt) -> int:
        return self._sum_lengths(
            texts_of(prompt, self._config.scope), self._prepare_prompts([prompt])
        )

    def _sum_lengths(self, texts: Iterable[str], new_features: dict[str, Features]) -> int:
        return sum(
            len(new_features[text]) if text in new_features else self.table.get_token_count(text)
            for text in texts
        )

    def _prepare_prompts(self, prompts: Iterable[Prompt]) -> dict[str, Features]:
        """Checks each prompt's length, and returns the features of the texts that the table lacks.

        It is thread-safe, and blocks only if it needs the encoder.
        """
        pieces = {prompt: texts_of(prompt, self._config.scope) for prompt in prompts}
        new_texts = {text for texts in pieces.values() for text in texts if text not in self.table}
        cached = self._new
        found = {text: cached[text] for text in new_texts if text in cached}
        if missing := sorted(new_texts - found.keys()):
            with self._encoding:
                encoded = encode_texts(self._encoder, missing, self._config.scope, singly=True)
                found |= (fresh := dict(zip(missing, encoded, strict=True)))
                # Replaced and not changed, since others may be reading it.
                self._new = dict(list((self._new | fresh).items())[-_NEW_TEXTS_KEPT:])
        for prompt, texts in pieces.items():
            _check_length(prompt, self._sum_lengths(texts, found), self._config.tokens)
        return found

    @functools.cached_property
    def _encoder(self) -> TextEncoder:
        return self.checked_encoder()

    def checked_encoder(self) -> TextEncoder:
        """The encoder, once it has shown itself to be the one that made the table."""
        encoder = TextEncoder(self._config.encoder, self._config.tokens)
        text, then = next(iter(self.table.items()))
        (now,) = encode_texts(encoder, [text], self._config.scope)
        if not is_alike(now, then):
            raise other_encoder(self._config)
        return encoder
