"""How a layer's attention reads and writes a ring, and how that ring lies in memory."""

import dataclasses
from typing import NamedTuple

import einops
import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from incantation_jax.nn import rope
from incantation_jax.nn.attention import Attention, Heads
from incantation_jax.nn.block import FrameHeads, KeysValues
from incantation_jax.runtime.sharding import split

Clock = Int[Array, " batch"]


def write(old: Array, new: Array, start: Clock, axis: int = 1) -> Array:
    """Puts `new` into `old` along `axis`, at each example's own `start`."""
    if len(old) == 1:  # XLA fuses a plain update with whatever makes it, and not so a scatter.
        return jax.lax.dynamic_update_slice_in_dim(old, new, start[0], axis)
    put = jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))
    return put(old, new, start, axis - 1)


class Slots(NamedTuple):
    """One layer's keys and values, in a `Layout`."""

    raw_keys: Array
    keys: Array  # Rotated from the raw ones once a frame, as seen from the newest frame.
    values: Array


@dataclasses.dataclass(frozen=True)
class Layout:
    """How slots of `n` tokens lie in memory: end to end, as the attention kernel reads them."""

    attention: Attention
    slots: int
    n: int

    @property
    def capacity(self) -> int:
        return self.attention.key_capacity(self.slots * self.n)

    @property
    def axes(self) -> tuple[str, ...]:
        return ("batch", "heads") if self.attention.heads_first else ("batch", "tokens", "heads")

    def turned(self, x: Heads) -> Array:
        """Goes from tokens before heads to the kernel's order, or back."""
        return x.swapaxes(1, 2) if self.attention.heads_first else x

    def pack(self, frames: FrameHeads) -> Array:
        """Lays out the first slots, and leaves the rest empty."""
        flat = einops.rearrange(frames, "b f n h d -> b (f n) h d")
        return self.turned(
            jnp.pad(flat, ((0, 0), (0, self.capacity - flat.shape[1]), (0, 0), (0, 0)))
        )

    def unpack(self, packed: Array) -> FrameHeads:
        flat = self.turned(packed)[:, : self.slots * self.n]
        return einops.rearrange(flat, "b (f n) h d -> b f n h d", n=self.n)

    def filled(self, frames: KeysValues, rotation: rope.Rotation) -> Slots:
        arrays = frames.keys, rope.rotate(frames.keys, rotation), frames.values
        return Slots(*(split(self.pack(each), *self.axes) for each in arrays))

    def put(self, packed: Array, frame: Heads, slot: Clock) -> Array:
        axis = 1 + self.attention.heads_first
        return split(
            write(packed, self.turned(frame[:, : self.n]), slot * self.n, axis), *self.axes
        )


@flax.struct.dataclass
class Visit:
    """One frame of a pass. It writes its keys into its slot, and attends to the filled slots."""

    slot: Clock
    seen: Clock  # How many slots it sees.
    rotation: rope.Rotation  # Its own.
    # A frame's first visit turns all the keys to their new positions. This is in the ring's layout.
    ring_rotation: rope.Rotation | None = None
    commits: bool = flax.struct.field(pytree_node=False, default=False)


class Kept(NamedTuple):
    slots: Slots
    committed: KeysValues | None  # The raw keys of the frame that the pass committed, if any.


@flax.struct.dataclass
class RingView:
    """The view of a pass whose frames visit the ring one after another."""

    layout: Layout = flax.struct.field(pytree_node=False)
    visits: tuple[Visit, ...]

    def attend(
        self, attention: Attention, query: FrameHeads, own: KeysValues, slots: Slots
    ) -> tuple[Float[Array, "batch frames n heads head_dim"], Kept]:
        layout, (raw, keys, values), committed, mixed = self.layout, slots, None, []
        # Queries are rotated together, and before any write, so that one kernel can do it.
        asking = [
            rope.rotate(query[:, frame, None], visit.rotation.like(query))[:, 0]
            for frame, visit in enumerate(self.visits[-query.shape[1] :])
        ]
        for frame, visit in enumerate(self.visits, -len(self.visits)):
            new = KeysValues(*(x[:, frame, None, : layout.n] for x in own))
            if visit.ring_rotation is not None:
                keys = rope.rotate(raw, visit.ring_rotation)
            if visit.commits:
                raw, committed = layout.put(raw, new.keys[:, 0], visit.slot), new
            keys = layout.put(keys, rope.rotate(new.keys, visit.rotation)[:, 0], visit.slot)
            values = layout.put(values, new.values[:, 0], visit.slot)
            if -frame <= len(asking):
                seen = layout.turned(keys), layout.turned(values), layout.n * visit.seen[:, None]
                with jax.named_scope("attention"):
                    mixed.append(attention(asking[frame], *seen))
            # Unless the next write waits for this read, XLA copies the ring so that both can run.
            mixed, raw, keys, values = jax.lax.optimization_barrier((mixed, raw, keys, values))
        return jnp.stack(mixed, axis=1), Kept(Slots(raw, keys, values), committed)
