"""Runs the protocols on a model and its baseline, beside the controls of each score."""

import copy
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from incantation_jax import worlds
from incantation_jax.core import outside
from incantation_jax.core.clock import LATENTS_PER_SECOND
from incantation_jax.core.errors import UserError, noting
from incantation_jax.core.settings import EvaluationSettings
from incantation_jax.evaluation import (
    explanation,
    fidelity,
    fights,
    fvd,
    protocols,
    report,
    rollouts,
    statistics,
    trials,
)
from incantation_jax.evaluation.clip_store import ClipStore
from incantation_jax.evaluation.options import AXES, OF_TRUE_CLIPS, Options, parts_to_run
from incantation_jax.evaluation.protocols import Results
from incantation_jax.evaluation.recorded import Recorded, has_judge
from incantation_jax.evaluation.trials import Trial
from incantation_jax.media import label_map, manifest, provenance, timeline
from incantation_jax.media.timeline import Frames, Recording
from incantation_jax.runtime import files
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.weights import build

_CROWDED_SECONDS = 30  # Of random play before `three_entity_long`.
_log = logging.getLogger(__name__)


def _held_out(
    models: Iterable[WorldModel], path: Path, labels: Path | None
) -> tuple[list[Recording], Results]:
    """A manifest's recordings, without those that any of the models was trained on."""
    first, *_ = models = list(models)
    actions = label_map.read_label_map(labels) if labels else None
    listed = manifest.read_recordings(path, dict(first.config.data.entity_names), actions)
    learnt = frozenset().union(*(each.trained_on or () for each in models))
    kept = [each for each in listed if each.video and not provenance.marks_of(each.video) & learnt]
    if not kept:
        raise UserError(
            f"All {len(listed)} recording(s) of {path} were trained on, so none is held out. "
            "Name others, or leave --manifest out."
        )
    # A model does not know an entity that only validation recordings have.
    errors, usable = list[str](), []
    for recording in kept:
        with noting(errors, recording.place):
            first.cast.check(recording.timelines)
            usable.append(recording)
    if not usable:
        raise UserError(errors[0])
    if errors:
        _log.warning("Skipping %d recording(s), of which the first is: %s", len(errors), errors[0])
    is_checked = all(each.trained_on is not None for each in models)
    return usable, {
        "used": len(usable),
        "trained_on": len(listed) - len(kept),
        "checked": is_checked,
    }


def _axes(
    world: worlds.World, settings: EvaluationSettings, options: Options
) -> Iterator[tuple[str, list[Trial]]]:
    def seen_in(part: worlds.World) -> list[trials.Probe]:
        return [probe for probe in trials.seen_probes(part) if probe.expected]

    spread = functools.partial(trials.spread_trials, total=settings.trials, seed=options.seed)
    casts = world.by_cast() if isinstance(world, Recorded) else [world]
    sizes = settings.starts, settings.seeds, options.seed
    yield "seen", [t for each in casts for t in trials.make_trials(each, seen_in(each), *sizes)]
    if worlds.can_play(world):
        yield "transfer", spread(world, trials.transfer_probes(world))
        yield "oov", spread(world, trials.wording_probes(world.one_word_changed))
        yield "reworded", spread(world, trials.wording_probes(world.reworded))
        yield "composed", spread(world, trials.composed_probes(world))
        yield "negated", spread(world, trials.wording_probes(world.negated))
        crowded = spread(world, seen_in(world), entities=3) if len(world.repertoires) > 2 else []
        yield "three_entity", crowded
        yield "three_entity_long", crowded
    if options.probes:
        probes = trials.read_probes(options.probes, world, has_judge(world))
        if absent := {p.entity or "" for p in probes}.difference(*(c.repertoires for c in casts)):
            raise UserError(
                f"{options.probes}: no first frame shows {min(absent)}. Name a recording that "
                "does in --manifest."
            )
        own = ((each, [p for p in probes if p.entity in each.repertoires]) for each in casts)
        yield "probes", [trial for each, asked in own if asked for trial in spread(each, asked)]


def _untried(world: worlds.World, seen: Sequence[Trial]) -> dict[str, list[str]]:
    entities = {entity for trial in seen for entity in trial.targets}
    actions = {action for trial in seen for action in trial.targets.values()}
    return {
        "entities": [name for name in world.repertoires if name not in entities],
        "actions": [name for name in trials.actions_of(world) if name and name not in actions],
    }


class _Run:
    """One evaluation, whose results grow a condition at a time."""

    def __init__(
        self, models: Mapping[str, WorldModel], world: worlds.World, seed: int, store: ClipStore
    ) -> None:
        self._models, self._world, self._seed, self._store = models, world, seed, store
        self.conditions: dict[str, Results] = {}

    def compare(self, name: str, title: str, score: Callable[[str, WorldModel], Results]) -> None:
        _log.info("%s.", title)
        ours, *others = (score(variant, model) for variant, model in self._models.items())
        self.conditions[name] = {"title": title, **ours}
        for theirs in others:
            self.conditions[name]["baseline"] = theirs
            if "outcomes" in ours:
                test = statistics.mcnemar(ours["outcomes"], theirs["outcomes"])
                self.conditions[name]["mcnemar"] = test

    def inject(self, name: str, title: str, made: Sequence[Trial], prelude: int = 0) -> None:
        def score(variant: str, model: WorldModel) -> Results:
            clips = protocols.injected(model, self._world, made, self._seed, prelude)
            heard = [protocols.has_input(model, trial) for trial in made]
            keep = self._store.for_trials(name, variant, made, heard, rated=name in AXES)
            return protocols.score_injection(self._world, made, clips, heard, keep)

        self.compare(name, title, score)

    def check_judge(self, axes: Mapping[str, Sequence[Trial]]) -> None:
        world = self._world
        assert worlds.can_play(world)
        for axis in ("seen", "transfer", "composed", "three_entity"):
            if made := axes.get(axis):
                clips, heard = (protocols.true_clip(world, t) for t in made), [True] * len(made)
                keep = self._store.for_trials(axis, "true video", made, heard, rated=False)
                name = "true_video" if axis == "seen" else f"true_video_{axis}"
                title = f"Judge on true video: {AXES[axis].lower()}"
                scores = protocols.score_injection(world, made, clips, heard, keep)
                self.conditions[name] = {"title": title, **scores}

    def follow(self, count: int, seconds: int, features: fvd.VideoFeatures | None) -> None:
        world, scripts, firsts = self._world, [], []

        def true_clips() -> Iterator[tuple[worlds.Script, Frames]]:
            for script, frames in protocols.true_episodes(world, count, seconds, self._seed):
                scripts.append(script)
                firsts.append(frames[0].copy())
                yield script, frames[1:]

        def scored(variant: str, clips: Iterable[tuple[worlds.Script, Frames]]) -> Any:
            keep = self._store.for_scripts("trajectory", variant, scripts)
            return protocols.score_trajectories(world, clips, features, keep)

        true, true_logits = scored("true video", true_clips())

        def score(variant: str, model: WorldModel) -> Results:
            clips = rollouts.clips(model, firsts, scripts, self._seed, seconds * LATENTS_PER_SECOND)
            results, logits = scored(variant, zip(scripts, clips, strict=True))
            if features:
                results["fvd"] = fvd.frechet_distance(logits, true_logits)
            return dict(results)

        self.compare("trajectory", f"Trajectories of {seconds} s", score)
        self.conditions["true_trajectory"] = {"title": "The same as true video", **true}


def _clip_seconds(settings: EvaluationSettings, recordings: Sequence[Recording]) -> int:
    """Where no recording lasts as long as was asked, clips are as long as half of them last."""
    lengths = sorted(timeline.whole_latents(r.timelines) // LATENTS_PER_SECOND for r in recordings)
    is_short = lengths and lengths[-1] < settings.trajectory_seconds
    return max(1, lengths[(len(lengths) - 1) // 2]) if is_short else settings.trajectory_seconds


def _require_trajectories(
    world: worlds.World, settings: EvaluationSettings, seconds: int, options: Options
) -> None:
    needed = 2 if options.i3d else 1
    count = min(needed, settings.trajectories)
    if len(list(protocols.true_episodes(world, count, seconds, options.seed))) < needed:
        raise UserError(
            f"{'--i3d needs two trajectories' if options.i3d else 'A trajectory needs a clip'} of "
            f"{seconds} s of labelled video. Lower evaluation.trajectory_seconds, or use --only."
        )


def evaluate(model: WorldModel, out: Path, options: Options | None = None) -> Results:
    """Writes `results.json` and `report.html` to the new folder `out`, and returns the results."""
    options, settings = options or Options(), model.config.evaluation
    files.require_unused(out)
    parts, seed = parts_to_run(model, options), options.seed
    models = {"model": model} | ({"baseline": options.baseline} if options.baseline else {})
    results: Results = {"about": dict(options.about), "seed": seed}
    recordings: list[Recording] = []
    if options.manifest:
        recordings, results["recordings"] = _held_out(
            models.values(), options.manifest, options.labels
        )
    world = worlds.load_world(model.cast.judge) if model.cast.judge else Recorded(model, recordings)
    if settings.judge:
        world = copy.copy(world)
        vars(world)["judge"] = outside.load(settings.judge, "evaluation.judge", worlds.Judge)
    judged, staged = has_judge(world), worlds.can_play(world)
    every_axis = dict(_axes(world, settings, options))
    if not (seen := every_axis["seen"]):
        raise UserError("No first frame shows an entity that has an action to try.")
    if empty := [name for name in options.parts or () if every_axis.get(name) == []]:
        raise UserError(f"--only {empty[0]} has no trials in this world.")
    axes = {name: made for name, made in every_axis.items() if made and name in parts}
    for each in models.values():  # So that a probe which cannot be spelt is refused at once.
        asked = (t for t in axes.get("probes", ()) if protocols.has_input(each, t))
        each.conditioner.expect(rollouts.prompts_of(t.script(world))[-1] for t in asked)
    seconds = _clip_seconds(settings, recordings)
    if set(OF_TRUE_CLIPS) & set(parts):
        _require_trajectories(world, settings, seconds, options)
    features = fvd.VideoFeatures(options.i3d) if options.i3d else None
    chance = np.mean([math.prod(1 / len(world.repertoires[e]) for e in t.targets) for t in seen])
    results |= {"chance": float(chance), "untried": _untried(world, seen)}

    with files.staged(out) as draft:
        store = ClipStore(
            draft if options.clips or not judged else None, worlds.portraits_of(world)
        )
        run, long = _Run(models, world, seed, store), settings.long_seconds
        for name, made in axes.items():
            prelude = min(long, _CROWDED_SECONDS) * (name == "three_entity_long")
            run.inject(name, AXES[name].replace("random", f"{prelude} s of random"), made, prelude)
        if "long" in parts:
            run.inject("seen_after_rollout", f"Seen actions after {long} s of rollout", seen, long)
        if staged and "controls" in parts:
            run.check_judge(axes)
        if "controls" in parts:
            rng = np.random.default_rng(seed)
            wrong = [trials.misdirected(world, trial, rng) for trial in seen]
            run.inject("wrong_prompts", f"Wrong prompts (chance {chance:.1%})", wrong)
        if "trajectory" in parts:
            run.follow(settings.trajectories, seconds, features)
        true_clips = functools.partial(
            protocols.true_episodes,
            world,
            settings.trajectories,
            seconds,
            seed,
            build.frame_size(model.config),
        )
        if "fidelity" in parts:
            _log.info("PSNR and SSIM against horizon.")
            results["fidelity"] = fidelity.against_horizon(models, true_clips, seed)
        if "explanation" in parts:
            _log.info("True prompts against wrong ones.")
            found = {n: explanation.explain(each, true_clips, seed) for n, each in models.items()}
            results["explanation"] = {name: each for name, each in found.items() if each}
        if worlds.can_play(world) and "horizon" in parts:
            _log.info("Rollouts of %d s.", settings.horizon_seconds)
            sizes = settings.horizon_seconds, settings.episodes
            results["horizon"] = {
                variant: protocols.horizon(each, world, *sizes, seed)
                for variant, each in models.items()
            }
        if worlds.is_fight(world) and "rules" in parts:
            _log.info("The rules of the fight.")
            results["rules"] = fights.rules(models, world, settings.trajectories, seconds, seed)
        if worlds.is_fight(world) and "endings" in parts:
            _log.info("Fights with hit points.")
            results["endings"] = fights.endings(model, world, long, seed)
        results |= {
            "accuracy": {name: run.conditions[name]["accuracy"] for name in axes if judged},
            "conditions": run.conditions,
            "sampler": {"causal": model.causal, "steps": model.sampler.steps},
        }
        files.write_json(draft / "results.json", results)
        (draft / "report.html").write_text(report.page(results, store.examples), "utf-8")
        store.close()
    return results
