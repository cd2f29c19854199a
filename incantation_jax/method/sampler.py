"""The paper's streaming inference: the step that makes a latent frame, and a scan of it."""

import abc
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from incantation_jax.method import flow, randomness
from incantation_jax.method import ring as rings
from incantation_jax.method.backbone import Backbone, Latent
from incantation_jax.method.randomness import Keys
from incantation_jax.method.ring import Ring
from incantation_jax.nn import rope
from incantation_jax.nn.block import KeysValues
from incantation_jax.nn.dit import Latents, Params, Text, TextKeys, Time
from incantation_jax.nn.layer_stack import ByLayer
from incantation_jax.nn.ring_view import Clock, Layout, RingView, Slots, Visit

Conds = Float[Array, "batch time text_tokens text_dim"]


class Times(NamedTuple):
    """The sampler's noise levels as the layers read them. They are the same for every frame."""

    clean: Time
    steps: Time  # With a leading axis over the steps.


class Memory(NamedTuple):
    """What a student's ring holds. Its newest frame is committed by the pass that comes next."""

    layers: ByLayer[Slots]
    newest: Latent
    # Which frame `newest` is. If the ring has no frame to commit, this is the ring's `now`, whose
    # slot is overwritten before anything reads it.
    frame: Clock


class Trace(NamedTuple):
    """How the student made a frame. Self-Forcing replays it; compiled sampling drops it."""

    noisy: Float[Array, "steps batch height width channels"]
    denoised: Float[Array, "steps batch height width channels"]
    committed: ByLayer[KeysValues]  # The raw keys of the frame before it.


def frame_keys(keys: Keys, now: Array | int) -> Keys:
    """The noise of a frame depends on its index, not on how the rollout was cut into calls."""
    return randomness.fold_in(keys, now)


@dataclasses.dataclass(frozen=True)
class Sampler(abc.ABC):
    backbone: Backbone
    shape: tuple[int, int, int]
    steps: int
    shift: float

    @abc.abstractmethod
    def start(self, params: Params, first: Latent) -> Ring: ...

    @abc.abstractmethod
    def newest(self, ring: Ring) -> Latent: ...

    @abc.abstractmethod
    def observe(self, params: Params, times: Times, ring: Ring, latent: Latent) -> Ring:
        """Takes in a frame that it did not make."""

    @abc.abstractmethod
    def step(
        self, params: Params, times: Times, ring: Ring, text: TextKeys, keys: Keys
    ) -> tuple[Ring, Latent]:
        """Makes the next frame of episodes whose random keys are `keys`."""

    def read_text(self, params: Params, cond: Text) -> TextKeys:
        return self.backbone.read_text(params, cond)

    def read_times(self, params: Params) -> Times:
        levels = jnp.append(0.0, flow.sampling_levels(self.steps, self.shift))
        time = self.backbone.read_time(params, levels[None])
        clean = jax.tree.map(lambda x: x[:, :1], time)
        return Times(clean, jax.tree.map(lambda x: x[0, 1:, None, None], time))

    @property
    def layout(self) -> Layout:
        """The context has one more slot here, for the frame that is being made."""
        dit, (height, width, _) = self.backbone.dit, self.shape
        tokens = math.prod(dit.spec.grid(height, width))
        return Layout(dit.block.attention, 1 + self.backbone.context.slots, tokens)

    def _rotation(self, frames: Array, now: Clock) -> rope.Rotation:
        positions = self.backbone.context.positions(frames, now[:, None])
        return self.backbone.dit.spec.rotation(positions, jnp.zeros(self.shape))

    def _visit(self, slot: Clock, now: Clock) -> Visit:
        return Visit(slot, 1 + self.backbone.context.filled(now), self._rotation(now[:, None], now))

    def _pass(
        self,
        params: Params,
        layers: ByLayer[Slots],
        latents: Latents,
        time: Time,
        text: TextKeys | None,
        *visits: Visit,
    ) -> tuple[Latent, ByLayer[Slots], ByLayer[KeysValues]]:
        """Returns the last frame's velocity, the ring's layers, and any committed keys."""
        view, each = RingView(self.layout, visits), self.backbone.dit.layers.each
        velocity, kept = self.backbone.run(
            params, latents, time, text, view, layers, len(visits) - 1
        )
        return velocity[:, 0], each(lambda k: k.slots, kept), each(lambda k: k.committed, kept)


@dataclasses.dataclass(frozen=True)
class Student(Sampler):
    """Samples in a few steps, against a ring of raw keys and values.

    A finished frame is committed by a pass at level 0 that reads no text, so a prompt reaches
    later frames only through the picture. That pass waits for the next frame's first step, and
    the two go through the weights together. The paper gives the two steps and the ring of raw
    keys. Their levels, the fresh noise between them and this commit are ours.
    """

    unroll: bool = True  # Whether the steps are laid out in line, or are a loop.

    def start(self, params: Params, first: Latent) -> Ring:
        dit, zero = self.backbone.dit, jnp.zeros(len(first), jnp.int32)
        shape = len(first), 1, self.layout.n, dit.spec.heads, dit.spec.head_dim
        nothing = KeysValues(*jnp.zeros((2, *shape), dit.block.linear.dtype))
        rotation = self._rotation(zero[:, None], zero)
        layers = self.backbone.each_layer(params, lambda _: self.layout.filled(nothing, rotation))
        return Ring(Memory(layers, first, zero), zero + 1)

    def newest(self, ring: Ring) -> Latent:
        latent: Latent = ring.contents.newest
        return latent

    def noise(self, keys: Keys, now: Array | int) -> Float[Array, "steps batch height width c"]:
        return randomness.normal(frame_keys(keys, now), (self.steps, *self.shape)).swapaxes(0, 1)

    def _visits(self, ring: Ring) -> tuple[Visit, Visit]:
        """Places the frame that is to be committed, and the frame that is to be made."""
        layout, frames = self.layout, (ring.contents.frame, ring.now)
        commit, target = (self._visit(rings.slot_of(at, layout.slots), at) for at in frames)
        every_slot = self._rotation(rings.frames_in(ring.now, layout.slots), ring.now)
        return (
            dataclasses.replace(commit, commits=True),
            dataclasses.replace(target, ring_rotation=jax.tree.map(layout.pack, every_slot)),
        )

    def observe(self, params: Params, times: Times, ring: Ring, latent: Latent) -> Ring:
        (layers, newest, _), (commit, target) = ring.contents, self._visits(ring)
        _, layers, _ = self._pass(params, layers, newest[:, None], times.clean, None, commit)

        def turned(slots: Slots) -> Slots:
            assert target.ring_rotation is not None
            return slots._replace(keys=rope.rotate(slots.raw_keys, target.ring_rotation))

        layers = self.backbone.dit.layers.each(turned, layers)
        return Ring(Memory(layers, latent, ring.now), ring.now + 1)

    def traced_step(
        self, params: Params, times: Times, ring: Ring, text: TextKeys, keys: Keys
    ) -> tuple[Ring, Trace]:
        (layers, newest, _), (commit, target) = ring.contents, self._visits(ring)
        noise, again = self.noise(keys, ring.now), dataclasses.replace(target, ring_rotation=None)

        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b[0]], axis=1), *times)
        frames = jnp.stack([newest, noise[0]], axis=1)
        velocity, layers, committed = self._pass(params, layers, frames, both, text, commit, target)
        first = noise[0], flow.denoised(noise[0], velocity, both.level[:, 1])

        def denoise(carry: tuple[Any, Latent], drawn: tuple[Time, Latent]) -> tuple[Any, Any]:
            (layers, latent), (time, noise) = carry, drawn
            noisy = flow.add_noise(latent, noise, time.level[:, 0])
            velocity, layers, _ = self._pass(params, layers, noisy[:, None], time, text, again)
            latent = flow.denoised(noisy, velocity, time.level[:, 0])
            return (layers, latent), (noisy, latent)

        (layers, latent), later = jax.lax.scan(
            denoise,
            (layers, first[1]),
            jax.tree.map(lambda x: x[1:], (times.steps, noise)),
            unroll=self.unroll,
        )
        noisy, denoised = (jnp.concatenate([a[None], b]) for a, b in zip(first, later, strict=True))
        return Ring(Memory(layers, latent, ring.now), ring.now + 1), Trace(
            noisy, denoised, committed
        )

    def step(
        self, params: Params, times: Times, ring: Ring, text: TextKeys, keys: Keys
    ) -> tuple[Ring, Latent]:
        ring, _ = self.traced_step(params, times, ring, text, keys)
        return ring, ring.contents.newest


@functools.partial(jax.jit, static_argnums=0)
def rollout(
    sampler: Sampler, params: Params, ring: Ring, conds: Conds, key: PRNGKeyArray
) -> tuple[Ring, Latents]:
    """Makes one latent frame for each of `conds`, and returns also the ring from which to go on."""
    keys, times = randomness.for_each(key, len(conds)), sampler.read_times(params)

    def step(ring: Ring, cond: Text) -> tuple[Ring, Latent]:
        return sampler.step(params, times, ring, sampler.read_text(params, cond), keys)

    ring, latents = jax.lax.scan(step, ring, conds.swapaxes(0, 1))
    return ring, latents.swapaxes(0, 1)
