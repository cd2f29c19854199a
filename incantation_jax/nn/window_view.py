"""What the frames of a window see, when their keys are in no ring."""

import einops
import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from incantation_jax.nn import rope
from incantation_jax.nn.attention import Attention
from incantation_jax.nn.block import FrameHeads, KeysValues


def shared(x: Array, rows: int) -> Array:
    """Repeats each row of a batch for the neighbours that share it, until there are `rows`."""
    return x if len(x) == rows else x.repeat(rows // len(x), axis=0)


@flax.struct.dataclass
class WindowView:
    """The plain view: a pass's frames come first, and then earlier ones with raw keys.

    If the past has fewer rows than the pass, each serves that many neighbours in the batch.
    """

    rotation: rope.Rotation
    past_rotation: rope.Rotation | None
    visible: Int[Array, "batch groups"]  # How many of the first frames each frame sees, or all do.

    def attend(
        self, attention: Attention, query: FrameHeads, own: KeysValues, past: KeysValues | None
    ) -> tuple[FrameHeads, KeysValues]:
        n = self.rotation.cos.shape[2]
        own = KeysValues(*(x[:, :, :n] for x in own))
        seen = own._replace(keys=rope.rotate(own.keys, self.rotation))
        if past is not None and self.past_rotation is not None:
            past = past._replace(keys=rope.rotate(past.keys, self.past_rotation))
            past = jax.tree.map(lambda x: shared(x, len(query)), past)
            seen = jax.tree.map(lambda *pair: jnp.concatenate(pair, axis=1), seen, past)
        query = rope.rotate(query, self.rotation.like(query))
        q, k, v = (einops.rearrange(x, "b f n h d -> b (f n) h d") for x in (query, *seen))
        with jax.named_scope("attention"):
            return attention(q, k, v, self.visible * n).reshape(query.shape), own


@flax.struct.dataclass
class WholeView:
    """A history and then its targets, in one pass. No target sees another."""

    history: WindowView
    target: WindowView  # With a row for each target.

    def attend(
        self, attention: Attention, query: FrameHeads, own: KeysValues, _: None
    ) -> tuple[FrameHeads, None]:
        slots, targets = self.history.rotation.cos.shape[1], len(self.target.visible) // len(query)

        def of_targets(x: FrameHeads) -> FrameHeads:
            return einops.rearrange(x[:, -targets:], "b t n h d -> (b t) 1 n h d")

        past = KeysValues(*(x[:, :slots, : self.history.rotation.cos.shape[2]] for x in own))
        own = KeysValues(*map(of_targets, own))
        mixed = self.target.attend(attention, of_targets(query), own, past)[0]
        mixed = einops.rearrange(mixed, "(b t) 1 n h d -> b t n h d", t=targets)
        if query.shape[1] == targets:  # The last layer may need nothing of the history but keys.
            return mixed, None
        earlier = self.history.attend(attention, query[:, :slots], past, None)[0]
        return jnp.concatenate([earlier, mixed], axis=1), None
