"""What a data folder holds, in words: for a user to check before training on it."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

from incantation_jax.core.clock import LATENTS_PER_SECOND
from incantation_jax.data.sources import labelled_prompts
from incantation_jax.media.timeline import Recording, likeness


def _duration(latents: int) -> str:
    seconds = latents / LATENTS_PER_SECOND
    return f"{seconds / 3600:.2f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"


def _mixed_orders(recordings: Sequence[Recording]) -> Iterator[str]:
    """Sampling puts a manifest's entities in one order. A built-in world varies it on purpose."""
    first: dict[tuple[str, str], Recording] = {}
    for recording in filter(lambda each: each.video, recordings):
        for a, b in itertools.combinations(recording.timelines, 2):
            if (b, a) in first and (a, b) not in first:
                yield (
                    f"{b} and {a} come in two orders: {b} first at {first[b, a].place}, and {a} "
                    f"first at {recording.place}. One scene then has two prompts to be learnt."
                )
            first.setdefault((a, b), recording)


def summarise(splits: Mapping[str, Sequence[tuple[Recording, int]]]) -> Iterator[str]:
    """Lines about recordings, each given with its count of latent frames after the first."""
    present = collections.Counter[str]()
    unmapped_presses = collections.Counter[str]()
    actions = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for split, members in splits.items():
        length = _duration(sum(latents for _, latents in members))
        yield f"{split}: {len(members)} recording(s), {length}."
        for recording, latents in members:
            unmapped_presses.update(recording.unmapped_presses)
            present.update(dict.fromkeys(recording.timelines, latents))
            for prompt in labelled_prompts(recording)[:latents]:
                for entity, action in prompt:
                    actions[entity][action] += 1
    for entity, total in present.items():
        shares = [*actions[entity].most_common(), ("unlabelled", total - actions[entity].total())]
        yield f"{entity}: " + ", ".join(f"{name} {count / total:.1%}" for name, count in shares)
    for column, count in unmapped_presses.most_common():
        yield (
            f"The label map never names the column {column!r}, which is pressed in {count:,} "
            "frame(s). Their labels ignore it."
        )
    yield from _mixed_orders([each for members in splits.values() for each, _ in members])
    for names in (present, [action for each in actions.values() for action in each]):
        spellings: dict[str, dict[str, None]] = {}
        for name in names:
            spellings.setdefault(likeness(name), {})[name] = None
        for alike in spellings.values():
            if len(alike) > 1:
                listed = " and ".join(map(repr, alike))
                yield f"{listed} differ only in case or spacing, and will be learnt apart."
