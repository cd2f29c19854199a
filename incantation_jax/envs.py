"""A model as a PettingZoo or a Gymnasium environment. They need the extra `envs`."""

import os
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import gymnasium
import jax
import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.utils import seeding

from incantation_jax.core.clock import FRAMES_PER_LATENT, LATENTS_PER_SECOND
from incantation_jax.core.errors import UserError, unknown_name
from incantation_jax.media.timeline import Frame, Frames
from incantation_jax.streaming.loading import load
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.weights import build

Model = WorldModel | str | os.PathLike[str]
Opponent = Callable[[str, np.ndarray], str]
"""Gives an entity's phrase, from its name and the latest observation."""

# `render` gives one frame for each step.
_METADATA = {
    "name": "incantation_v0",
    "render_modes": ["rgb_array"],
    "render_fps": LATENTS_PER_SECOND,
}
_LONGEST_PHRASE = 40
_OPPONENTS_HOLD = 2  # Steps, which an attack needs to land.


class FightEnv(pettingzoo.ParallelEnv):
    """Each entity is an agent, and a step is 0.25 s.

    Its reward is the points that the others lost in a step, less its own. It is terminated when it
    has none left, or no other has.
    """

    metadata = _METADATA

    def __init__(
        self,
        model: Model,
        *,
        entities: Sequence[str] | None = None,
        observations: Literal["pixels", "latents"] = "pixels",
        actions: Literal["indices", "text"] = "indices",
        hit_points: int | Mapping[str, int] = 5,
        seconds: float = 60,
        render_mode: str | None = None,
    ) -> None:
        for kind, given, known in (
            ("kind of observations", observations, ("pixels", "latents")),
            ("kind of actions", actions, ("indices", "text")),
            ("render_mode", render_mode or "rgb_array", ("rgb_array",)),
        ):
            if given not in known:
                raise unknown_name(kind, given, known)
        self.model = model = model if isinstance(model, WorldModel) else load(model)
        cast = model.cast
        self.possible_agents = list(cast.check(cast.leads if entities is None else entities))
        if len(self.possible_agents) < 2 or not seconds > 0:
            raise UserError("A fight needs two entities or more, and seconds above 0.")
        model.full_health(hit_points, [self.possible_agents])
        self.agents, self.render_mode = list[str](), render_mode
        self._hit_points, self._steps = hit_points, seconds * LATENTS_PER_SECOND
        self._sees_pixels, self._speaks = observations == "pixels", actions == "text"
        self._rng, _ = seeding.np_random()
        # Falling is the policy's to order. As an action it would evade every blow.
        self.phrases = {
            name: [each for each in cast.vocabulary[name] if each != model.config.state.fallen]
            for name in self.possible_agents
        }
        self.observation_spaces = {name: self._observation_space() for name in self.phrases}
        self.action_spaces = {name: self._action_space(own) for name, own in self.phrases.items()}

    def _observation_space(self) -> spaces.Box:
        config, most = self.model.config, float(np.finfo(np.float16).max)
        if self._sees_pixels:
            return spaces.Box(0, 255, (FRAMES_PER_LATENT, *build.frame_size(config), 3), np.uint8)
        return spaces.Box(-most, most, build.latent_shape(config), np.float32)

    def _action_space(self, phrases: Sequence[str]) -> spaces.Space[Any]:
        if self._speaks:
            return spaces.Text(_LONGEST_PHRASE, charset=string.ascii_letters + " ")
        return spaces.Discrete(len(phrases))

    def observation_space(self, agent: str) -> spaces.Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def _seen(self, frames: Frames) -> tuple[dict[str, Any], dict[str, Any]]:
        self._frame: Frame = frames[-1]
        shown = frames if self._sees_pixels else self.session.latent
        infos = {name: {"hit_points": self.session.hit_points} for name in self.agents}
        return {name: shown.copy() for name in self.agents}, infos

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self._rng, _ = seeding.np_random(seed)
        self.agents = list(self.possible_agents)
        self.session = self.model.start(
            int(self._rng.integers(2**32)), entities=self.agents, hit_points=self._hit_points
        )
        return self._seen(self.session.first_frame[None].repeat(FRAMES_PER_LATENT, axis=0))

    def _phrase(self, agent: str, action: Any) -> Any:
        if agent not in self.phrases:
            raise unknown_name("agent", agent, self.phrases)
        if self._speaks or isinstance(action, str):
            return action
        if isinstance(action, jax.Array):
            action = np.asarray(action)
        if action not in self.action_space(agent):
            raise UserError(
                f"{agent} has the actions 0 to {len(self.phrases[agent]) - 1}, not {action!r}."
            )
        return self.phrases[agent][action]

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        if not self.agents:
            raise UserError("No fight is under way. Call reset.")
        before, agents = self.session.hit_points, self.agents
        frames = self.session.step({name: self._phrase(name, a) for name, a in actions.items()})
        (observations, infos), points = self._seen(frames), self.session.hit_points
        lost = {name: before[name] - points[name] for name in points}
        rewards = {name: float(sum(lost.values()) - 2 * lost[name]) for name in agents}
        standing = [name for name in agents if points[name] > 0]
        terminated = {name: name not in standing or len(standing) == 1 for name in agents}
        is_late = len(self.session.record) >= self._steps
        truncated = {name: is_late and not terminated[name] for name in agents}
        self.agents = [name for name in agents if not (terminated[name] or truncated[name])]
        return observations, rewards, terminated, truncated, infos

    def render(self) -> Frame | None:
        return self._frame if self.render_mode else None


class OneFighterEnv(gymnasium.Env[np.ndarray, Any]):
    """The first entity is the agent. The others follow `opponent`, or act at random."""

    metadata = _METADATA

    def __init__(self, model: Model, *, opponent: Opponent | None = None, **options: Any) -> None:
        self.fight, self._opponent = FightEnv(model, **options), opponent or self._at_random
        self._agent, *self._others = self.fight.possible_agents
        self.observation_space = self.fight.observation_space(self._agent)
        self.action_space = self.fight.action_space(self._agent)
        self.render_mode, self._held = self.fight.render_mode, dict[str, str]()

    def _at_random(self, entity: str, _: np.ndarray) -> str:
        if len(self.fight.session.record) % _OPPONENTS_HOLD == 0:
            self._held[entity] = str(self.np_random.choice(self.fight.phrases[entity]))
        return self._held[entity]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        observations, infos = self.fight.reset(int(self.np_random.integers(2**32)))
        self._latest = observations[self._agent]
        return self._latest, infos[self._agent]

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        if self._agent not in self.fight.agents:
            raise UserError("No fight is under way. Call reset.")
        orders = {name: self._opponent(name, self._latest) for name in self._others}
        results = self.fight.step(orders | {self._agent: action})
        self._latest, reward, terminated, truncated, info = (each[self._agent] for each in results)
        return self._latest, reward, terminated, truncated, info

    def render(self) -> Any:
        return self.fight.render()


def parallel_env(model: Model, **options: Any) -> FightEnv:
    return FightEnv(model, **options)


def gym_env(model: Model, **options: Any) -> OneFighterEnv:
    return OneFighterEnv(model, **options)
