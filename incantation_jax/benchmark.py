"""Times the streaming step of any config, decoding included, with random weights."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from incantation_jax import cli
from incantation_jax.benchmarking import (
    baseline,
    comparison,
    elsewhere,
    environment,
    exactness,
    machine,
    suite,
    sweeps,
    training_step,
    tuning,
)
from incantation_jax.benchmarking.new_phrase import time_new_phrase
from incantation_jax.core import tables
from incantation_jax.core.config import STAGES, changed, inputs_of
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import local_path
from incantation_jax.core.settings import Settings
from incantation_jax.runtime import chips, files
from incantation_jax.runtime import target as targets
from incantation_jax.streaming import decoders

_INCOMPATIBLE_WITH_AGAINST = (
    "sweep",
    "trace",
    "hlo",
    "profile",
    "baseline",
    "check",
    "tune",
    "compile_for",
    "compile_only",
)
_PRINTED_KERNELS = 12


def _flags() -> argparse.ArgumentParser:
    flags = cli.parser("benchmark", __doc__)
    add = flags.add_argument
    add("--json", type=local_path, help="also write the figures to this file")
    add("--frames", type=int, help="latent frames to time (default: about ten seconds' worth)")
    add("--batch", type=int, default=1, help="episodes stepped together")
    add("--full-vae", action="store_true", help="the same as --config.sampling.decoder=wan")
    add("--sweep", action="append", default=[], help="batch=1,2, window=4,7 or resolution=HxW,HxW")
    add(
        "--trace",
        type=local_path,
        help="write a profiler trace of a few frames to this new folder",
    )
    add("--hlo", type=local_path, help="write the step's programs to this new folder")
    add(
        "--torch-python",
        type=os.path.expanduser,
        default=sys.executable,
        help="the Python that runs the baseline",
    )
    add("--skip-text-encoder", action="store_true", help="do not time a phrase never seen before")
    add("--skip-start-up", action="store_true", help="do not time cold and cached compilation")
    add("--profile", action="store_true", help="add device time by kernel and by class")
    add("--stage", choices=STAGES, help="the stage that --training times (default: teacher)")
    add("--compile-only", action="store_true", help="with --training, only fill JAX's cache")
    add(
        "--compare",
        nargs=2,
        type=local_path,
        metavar=("A.json", "B.json"),
        help="compare two results, with no --config; exit status 1 if B is slower beyond noise",
    )
    add(
        "--against",
        metavar="PYTHON_OR_FLAGS",
        help="compare interleaved runs: A with that Python or those XLA_FLAGS, and B as here",
    )
    add("--rounds", type=int, default=5, help="the pairs of runs of --against")
    add = flags.add_mutually_exclusive_group().add_argument
    add("--baseline", choices=["torch"], help="check and time the same student in PyTorch")
    add("--teacher", action="store_true", help="time the teacher's guided sampling instead")
    add("--training", action="store_true", help="time a training step instead")
    add("--check", action="store_true", help="compare the fast path with plain float32 instead")
    add(
        "--tune", action="store_true", help="time the engine's variants, and name the best, instead"
    )
    flags.add_argument(
        "--compile-for", metavar="TOPOLOGY", help="compile for h100-1, say, and time nothing"
    )
    return flags


def _options(args: argparse.Namespace, config: Settings) -> suite.Options:
    if args.batch < 1 or (args.frames is not None and args.frames < 1):
        raise UserError("--frames and --batch must be 1 or more.")
    of_sampling = args.sweep or args.trace or args.hlo or args.frames or args.batch > 1
    if (args.training or args.check) and (of_sampling or args.profile):
        raise UserError("--training and --check take only a config, and --json.")
    if (args.stage or args.compile_only) and not args.training:
        raise UserError("--stage and --compile-only need --training.")
    if args.tune and (args.sweep or args.trace or args.hlo or args.profile):
        raise UserError("--tune takes no --sweep, --trace, --hlo or --profile.")
    of_timing = args.sweep or args.trace or args.frames or args.baseline or args.profile
    if args.against is not None:
        if any(getattr(args, name) for name in _INCOMPATIBLE_WITH_AGAINST):
            names = ", ".join(f"--{name.replace('_', '-')}" for name in _INCOMPATIBLE_WITH_AGAINST)
            raise UserError(f"--against takes none of {names}.")
        if args.rounds < 2:
            raise UserError(f"--rounds must be 2 or more, not {args.rounds}.")
    if args.compile_for is not None and (of_timing or args.training or args.check or args.tune):
        raise UserError(
            "--compile-for runs nothing. It takes --teacher, --batch, --full-vae, --hlo and "
            "--json; `plan --compile` compiles training."
        )
    if args.json and args.json.is_dir():
        raise UserError(f"--json names a file, and {args.json} is a folder.")
    if args.json:
        files.require_replaceable(args.json, inputs_of(args.config, config))
    for folder in filter(None, (args.trace, args.hlo)):
        files.require_unused(folder)
    if args.baseline:
        quantised = config.sampling.precision in ("fp8", "int8")
        if (
            decoders.resolve_decoder_name(config) not in ("block", "taehv")
            or quantised
            or config.sampling.chips > 1
            or targets.here().platform == "tpu"
        ):
            raise UserError(
                "The baseline runs on a CPU or on one GPU, without --full-vae, taehv_super, FP8 "
                "or int8."
            )
        baseline.require_torch(args.torch_python)
    python = args.torch_python if args.baseline else None
    return suite.Options(
        args.teacher,
        args.batch,
        args.frames,
        python,
        args.trace,
        args.hlo,
        args.profile,
        args.skip_start_up,
    )


def _print_results(results: dict[str, Any]) -> None:
    summary = {name: value for name, value in results.items() if name not in ("samples", "profile")}
    print(tables.table(summary), flush=True)
    if profile := results.get("profile"):
        totals = {name: value for name, value in profile.items() if name != "kernels"}
        kernels = [row | {"kernel": row["kernel"][:70]} for row in profile["kernels"]]
        print(f"\nProfile, for each latent frame:\n{tables.table(totals)}\n")
        print(tables.columns(kernels[:_PRINTED_KERNELS], "ms", "calls", "class", "kernel"))


def _report_comparison(results: dict[str, Any], json_path: Path | None) -> None:
    """Prints and writes a comparison, and exits with status 1 if B is slower beyond noise."""
    print(tables.columns(results["metrics"], "metric", "A", "B", "ratio", "low", "high", "verdict"))
    print("The ratio is B's median time over A's, with 95% intervals that hold jointly.")
    for difference in results["differences"]:
        print(f"From A to B, {difference}.")
    if json_path:
        files.write_json(json_path, results)
    if results["is_slower"]:
        sys.exit(1)


def _run_here(args: argparse.Namespace, config: Settings, options: suite.Options) -> dict[str, Any]:
    points = {k: v for each in args.sweep for k, v in sweeps.points(each, config, options).items()}
    target = (targets.for_training if args.training else targets.for_sampling)(
        config, targets.here()
    )
    if not args.training and config.sampling.chips:
        targets.sampling_mesh(config, targets.here(), config.sampling.chips)
    limits = machine.measure_limits(target)
    about = {"measured_limits": limits._asdict(), **environment.describe_environment()}
    if args.tune:
        results = tuning.tune(config, options)
        names = "variant", "ms", "of_the_best_before", "relative_error", "verdict"
        print(tables.table(about), tables.columns(results["variants"], *names), sep="\n\n")
        print(f"\n{tuning.advice(results['best']['settings'])}")
        return results | about
    if args.training:
        results = training_step.time_training(config, args.stage or STAGES[0], limits)
    elif args.check:
        results = exactness.check_fast_path(config)
    else:
        results = suite.time_sampler(config, options, limits)
        if not args.skip_text_encoder:
            results["new_phrase"] = time_new_phrase(config)
    _print_results(results | about)
    if points:
        results["sweep"] = [
            {"point": name, **suite.time_sampler(*run, limits)} for name, run in points.items()
        ]
        shown = "point", "ms_per_latent", "video_frames_per_second", "fraction_of_floor"
        print(f"\n{tables.columns(results['sweep'], *shown)}")
    return results | about


def main(argv: cli.Arguments = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if "--against" in words[:-1]:  # argparse would take XLA's flags for its own.
        index = words.index("--against")
        words[index : index + 2] = ["=".join(words[index : index + 2])]
    if "--compare" in words:
        args = _flags().parse_args(words)
        if args.json:
            files.require_replaceable(args.json, args.compare)
        results = comparison.compare_results(*map(comparison.read_result, args.compare))
        return _report_comparison(results, args.json)
    args, config = cli.parse_with_config(_flags(), words)
    if args.baseline:  # PyTorch needs its share of the GPU's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    chips.claim_gpu_memory()
    if args.full_vae and config.codec.kind == "wan":
        config = changed(config, {"sampling.decoder": "wan"})
    options = _options(args, config)
    if args.against is not None:
        # Each run's own --json comes later, and so overrides this command's.
        words = [word for word in words if not word.startswith("--against=")]
        results = comparison.compare_against(args.against, words, args.rounds)
        return _report_comparison(results, args.json)
    if args.compile_only:
        training_step.compile_stage(config, args.stage or STAGES[0])
        return None
    if args.compile_for is None:
        results = _run_here(args, config, options)
    else:
        results = elsewhere.compile_for(config, chips.read_topology(args.compile_for), options)
        results |= environment.describe_software()
        print(f"Compiled, not timed.\n{tables.table(results)}")
    if args.json:
        files.write_json(args.json, results | {"config": config.to_dict()})
    if args.check and not results["agrees"]:
        raise UserError("The fast path does not agree with the plain one on this device.")


if __name__ == "__main__":
    cli.run(main)
