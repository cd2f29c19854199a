"""Trains the teacher and distils the two-step student, resuming what the work folder holds."""

import argparse
import dataclasses
import logging
import shlex
import sys
from pathlib import Path
from typing import Any

from incantation_jax import cli
from incantation_jax.core.clock import FPS, LATENTS_PER_SECOND
from incantation_jax.core.config import STAGES
from incantation_jax.core.paths import as_path
from incantation_jax.core.settings import Settings
from incantation_jax.data import sources
from incantation_jax.evaluation import report, suite
from incantation_jax.evaluation.options import Options, obstacle
from incantation_jax.runtime import chips, compilation_cache, files, hosts
from incantation_jax.runtime.compiler_options import get_compiler_options
from incantation_jax.streaming import scripted
from incantation_jax.training import pipeline
from incantation_jax.training.workdir import EVALUATION, ROLLOUT
from incantation_jax.weights import card, cost

_ROLLOUT_SECONDS = 20


def _show_student(workdir: Path, config: Settings) -> None:
    model = pipeline.trained_model(config, workdir, STAGES[-1])
    video, evaluation = workdir / ROLLOUT, workdir / EVALUATION
    if not video.exists():
        latent_count = _ROLLOUT_SECONDS * LATENTS_PER_SECOND
        script = scripted.improvise(model.cast, latent_count, seed=0)
        options = get_compiler_options(
            model.target, latent_count * cost.student_frame(config, 1).flops
        )
        target = dataclasses.replace(model.target, compiler_options=tuple(options.items()))
        scripted.film(
            dataclasses.replace(model, target=target),
            [scripted.Take(script, 0, _ROLLOUT_SECONDS * FPS, video)],
        )
    print(f"Model: {workdir / 'model'}\nVideo: {video}", flush=True)
    if model.cast.judge:
        if not files.is_whole(evaluation):
            # A filmed world has no true video of a trial, so trajectories check its judge.
            parts = (
                "seen",
                "controls",
                "long" if model.cast.world else "trajectory",
                "rules",
                "endings",
            )
            possible = [part for part in parts if not obstacle(part, model, Options())]
            print(
                scores := report.summary(suite.evaluate(model, evaluation, Options(parts=possible)))
            )
            card.add_scores(workdir / "model", scores)
        print(f"Report: {evaluation / 'report.html'}")
    else:
        print(
            "To score it on the held-out recordings: python -m incantation_jax.evaluate "
            f"--model {shlex.quote(str(workdir))} --manifest MANIFEST --out REPORT "
            "--only fidelity,explanation"
        )


def flags() -> argparse.ArgumentParser:
    parser = cli.parser("train", __doc__)
    parser.add_argument("--workdir", type=as_path, help="the run's folder (default: runs/CONFIG)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", type=as_path, help="a folder from `prepare` (default: make one)")
    source.add_argument("--manifest", type=as_path, help="recordings to prepare into WORKDIR/data")
    parser.add_argument("--stage", choices=STAGES, help="run this stage alone")
    cli.add_data_flags(parser)
    return parser


def main(argv: cli.Arguments = None) -> None:
    args, config = cli.parse_with_config(flags(), argv)
    footage = sources.footage_of(args.manifest, args.labels, args.skip_faulty)
    cli.join_hosts(args)
    workdir = args.workdir or Path("runs", Path(args.config).stem)
    stages = [args.stage] if args.stage else STAGES
    with compilation_cache.for_commands():
        pipeline.train(config, workdir, stages, data=args.data, footage=footage)
        if STAGES[-1] in stages:
            hosts.on_leader(lambda: _show_student(workdir, config))


def _quieten_orbax() -> None:
    """A failed save is reported once. Its threads would add a traceback for each array."""
    for noisy in ("absl", "asyncio"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)

    def show(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if str(error) != "Event loop is closed":
            sys.__excepthook__(kind, error, trace)

    sys.excepthook = show


if __name__ == "__main__":
    _quieten_orbax()
    chips.claim_gpu_memory()
    cli.run(main)
