"""Text to features, through a sentencepiece tokenizer and a frozen T5 encoder."""

import functools
import html
import math
from collections.abc import Sequence

import numpy as np
import sentencepiece
from jaxtyping import Float

from incantation_jax.core.errors import UserError
from incantation_jax.runtime.foreign import Source
from incantation_jax.text import t5

Features = Float[np.ndarray, "tokens text_dim"]

_BATCH = 16
TEXTS_PER_CHUNK = 256  # For each reading of a large encoder's weights.


def clean(text: str) -> str:
    """Text as Wan reads it: mojibake and HTML entities undone, and single spaces."""
    import ftfy  # Here, so that a machine that only replays known prompts can do without it.

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


class TextEncoder:
    """Reads its files only when they are first needed."""

    def __init__(self, name: str, max_tokens: int) -> None:
        self.source = Source(name)
        self.max_tokens = max_tokens

    @functools.cached_property
    def spec(self) -> t5.T5Spec:
        return t5.T5Spec.read(self.source)

    @functools.cached_property
    def _tokenizer(self) -> sentencepiece.SentencePieceProcessor:
        path = self.source.file("spiece.model")
        try:
            return sentencepiece.SentencePieceProcessor(str(path))
        except RuntimeError:
            raise UserError(f"{path} is cut short or damaged.") from None

    @functools.cached_property
    def _network(self) -> t5.T5Encoder:
        return t5.T5Encoder(*t5.open_files(self.source))

    def tokenize(self, text: str) -> list[int]:
        """Refuses what it would have to cut or blur: different phrases would then read alike."""
        ids: list[int] = self._tokenizer.encode(clean(text), add_eos=True)
        if len(ids) > self.max_tokens:
            raise UserError(
                f"{text[:200]!r} is {len(ids)} tokens long, "
                f"and text.tokens allows {self.max_tokens}."
            )
        if (unknown := self._tokenizer.unk_id()) in ids:
            piece = self._tokenizer.encode(clean(text), out_type=str)[ids.index(unknown)]
            raise UserError(
                f"The tokenizer of {self.source.name} cannot spell {piece!r} in {text!r}."
            )
        return ids

    def encode(self, texts: Sequence[str], singly: bool = False) -> list[Features]:
        """The features of each text's own tokens, without padding.

        A batch rounds differently, so only `singly` gives a text the same bits in any company.
        """
        tokenized = [self.tokenize(text) for text in texts]
        # Two fixed shapes, so that no text causes a compilation after the first.
        batch = 1 if singly or len(texts) == 1 else _BATCH
        features = []
        for start in range(0, len(texts), TEXTS_PER_CHUNK):
            chunk = tokenized[start : start + TEXTS_PER_CHUNK]
            rows = batch * math.ceil(len(chunk) / batch)
            ids, lengths = np.zeros((rows, self.max_tokens), np.int32), np.ones(rows, np.int32)
            for row, tokens in enumerate(chunk):
                ids[row, : len(tokens)], lengths[row] = tokens, len(tokens)
            encoded = self._network(
                ids.reshape(-1, batch, self.max_tokens), lengths.reshape(-1, batch)
            )
            by_text = encoded.reshape(rows, self.max_tokens, -1)
            features += [by_text[row, : len(tokens)].copy() for row, tokens in enumerate(chunk)]
        return features
