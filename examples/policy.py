"""Learns to fight inside the model, and is then scored in the true game against a random policy."""

import collections
from collections.abc import Callable

import numpy as np

import incantation_jax
from incantation_jax import envs

HOLD = 2  # An order lasts two steps, which an attack needs to land.
LESSONS, GAMES, ORDERS_A_GAME = 2000, 20, 40
DISCOUNT, EXPLORING = 0.7, 0.5

model, world = incantation_jax.load("duel"), incantation_jax.load_world("duel")
me, foe = model.cast.leads
plain = [each for each in model.cast.vocabulary[me] if each not in world.compositions]
ACTIONS = [each for each in plain if each != "Collapse"]


def distance(frames: np.ndarray) -> int:
    """The policy's whole state: how many strides lie between the fighters, read from pixels."""
    places = model.observer.places(frames, [me, foe])
    return min(round(abs(places[me] - places[foe]) / 6), 8)


def learn(rng: np.random.Generator) -> Callable[[int], str]:
    """Q-learning with a table. It never meets the true game."""
    env = envs.gym_env(model)
    values, visits = np.zeros((9, len(ACTIONS))), collections.Counter()
    state = distance(env.reset(seed=0)[0])
    for _ in range(LESSONS):
        action = rng.integers(len(ACTIONS)) if rng.random() < EXPLORING else values[state].argmax()
        gain, is_over = 0.0, False
        for _ in range(HOLD):
            if not is_over:
                frames, reward, *endings, _ = env.step(ACTIONS[action])
                gain, is_over = gain + reward, any(endings)
        visits[state, action] += 1
        wanted = gain + DISCOUNT * values[after := distance(frames)].max() * (not is_over)
        values[state, action] += (wanted - values[state, action]) / visits[state, action] ** 0.8
        state = distance(env.reset()[0]) if is_over else after
    return lambda state: ACTIONS[values[state].argmax()]


def true_game(policy: Callable[[int], str], seed: int) -> int:
    """Returns the hits that a policy deals a random foe, less those that it takes."""
    script, rng = {me: [], foe: []}, np.random.default_rng([seed, 1])
    theirs = [each for each in model.cast.vocabulary[foe] if each != "Collapse"]
    frames = world.play(script, np.random.default_rng(seed)).repeat(4, axis=0)
    for _ in range(ORDERS_A_GAME):
        script[me] += [policy(distance(frames[-4:]))] * HOLD
        script[foe] += [str(rng.choice(theirs))] * HOLD
        frames = world.play(script, np.random.default_rng(seed))  # The same past, and two more.
    read = world.judge(frames[1:], [me, foe])
    return read[foe].count("(hit)") - read[me].count("(hit)")


def main() -> None:
    rng = np.random.default_rng(0)
    for name, policy in (("learnt", learn(rng)), ("random", lambda _: str(rng.choice(ACTIONS)))):
        margins = [true_game(policy, seed) for seed in range(GAMES)]
        error = np.std(margins, ddof=1) / GAMES**0.5
        print(f"The {name} policy leads by {np.mean(margins):.1f} ± {error:.1f} hits a game.")


if __name__ == "__main__":
    main()
