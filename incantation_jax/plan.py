"""Says what a config would take on a topology: memory, time, and whether it fits."""

from typing import Any

from clu.parameter_overview import count_parameters

from incantation_jax import cli
from incantation_jax.benchmarking.sampling_plan import SamplingPlanner
from incantation_jax.codecs import taehv
from incantation_jax.core import tables
from incantation_jax.core.config import inputs_of
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import as_path, local_path
from incantation_jax.core.settings import Settings
from incantation_jax.data import dataset
from incantation_jax.runtime import chips, files
from incantation_jax.text import t5
from incantation_jax.training import compiling
from incantation_jax.training.planning import Planner, plan_text_table
from incantation_jax.weights import build


def other_parameters(config: Settings) -> dict[str, int]:
    """Counts the parameters of the frozen networks around the transformer."""
    codec = build.abstract_codec_params(config)
    if config.codec.kind != "wan":
        return {"codec": count_parameters(codec)}
    counts = {
        "vae": count_parameters(
            {name: part for name, part in codec.items() if "latents_" not in name}
        ),
        "tiny_decoder": count_parameters(taehv.get_param_shapes(config.codec)["decoder"]),
    }
    if config.model.text_dim == t5.UMT5_XXL.width:
        counts["umt5_xxl"] = t5.parameter_count(t5.UMT5_XXL)
    return counts


def _show(plan: dict[str, Any]) -> None:
    usable = plan["usable_bytes_per_chip"] / 1e9
    print(f"\n{plan['topology']}: {plan['chips']} chips with {usable:.1f} GB usable on each.")
    print(f"Hours assume {plan['utilisation']:.0%} of their peak rate.\n")
    titles = (
        "state+batch",
        "gradients",
        "codec",
        "activations*",
        "GB a chip",
        "TFLOP a step",
        "hours",
    )
    print(f"{'':<24}" + "".join(f"{title:>14}" for title in titles) + "  remat, microbatches")
    for name, stage in plan["stages"].items():
        sizes = [each / 1e9 for each in (*stage["bytes"].values(), stage["bytes_per_chip"])]
        cells = *sizes, stage["flops_per_step"] / 1e12, stage["hours"]
        how = "  {remat}, {microbatches}".format(**stage)
        print(f"{name:<24}" + "".join(f"{cell:>14,.2f}" for cell in cells) + how)
    print("* An estimate.\n")
    print(f"It fits, and takes {plan['hours']:,.1f} hours." if plan["fits"] else "It does not fit.")
    for line in plan["advice"]:
        print(f"- {line}")
    print(f"A session: {_session(plan['sampling'])}")


def _show_text_table(table: dict[str, Any]) -> None:
    if table["bytes"]:
        basis = "an estimate; see --data and --prompts" if table["is_estimate"] else "counted"
        print(
            f"The text table of {table['prompts']:,} prompts takes {table['bytes'] / 1e9:,.3g} GB "
            f"of disk ({basis}), and is not loaded into memory."
        )


def _session(plan: dict[str, Any]) -> str:
    if not plan["fits"]:
        return plan.get("advice", "it does not fit.")
    words = "{:.1f} GB on {chips} chip(s) in {precision}, {ms_per_latent:.3g} ms a latent frame"
    return words.format(plan["bytes_per_chip"] / 1e9, **plan)


def _show_least(least: dict[str, Any]) -> None:
    print("\nThe least hardware that fits, by calculation:\n")
    print(f"{'chip':<11}{'to train':<14}{'hours':>8}   {'to sample':<13}")
    for family, found in least.items():
        training, sampling = "none", "none"
        if found["training"]:
            training = "{topology:<14}{hours:>8,.1f}".format(**found["training"])
        if found["sampling"]:
            sampling = f"{found['sampling']['topology']:<13}{_session(found['sampling'])}"
        print(f"{family:<11}{training:<22}   {sampling}")


def main(argv: cli.Arguments = None) -> None:
    flags = cli.parser("plan", __doc__)
    flags.add_argument("--topology", help="such as v5p-128 or h100-16 (default: find the least)")
    flags.add_argument("--utilisation", type=float, default=0.4, help="of the chips' peak rate")
    flags.add_argument(
        "--compile", action="store_true", help="also compile each stage's step for the topology"
    )
    prompts = flags.add_mutually_exclusive_group()
    prompts.add_argument("--data", type=as_path, help="count the text table of this prepared data")
    prompts.add_argument(
        "--prompts", type=int, default=5000, help="estimate it for this many distinct prompts"
    )
    flags.add_argument("--json", type=local_path, help="also write the figures to this file")
    args, config = cli.parse_with_config(flags, argv)
    if args.json:
        files.require_replaceable(args.json, [*inputs_of(args.config, config), args.data])
    if not 0 < args.utilisation <= 1:
        raise UserError("--utilisation is a share above 0 and at most 1, such as 0.4.")
    if args.prompts < 1:
        raise UserError(f"--prompts must be at least 1, not {args.prompts}.")
    topology = None if args.topology is None else chips.read_topology(args.topology)
    if args.compile and not topology:
        raise UserError("--compile needs a --topology to compile for, such as h100-16.")
    compiled = compiling.compile_stages(config, topology) if args.compile and topology else None
    parameters = int(count_parameters(build.abstract_params(config)))
    others = {name: int(count) for name, count in other_parameters(config).items()}
    for name, count in {"transformer": parameters, **others}.items():
        print(f"{name:<14}{count:>15,} parameters")
    results: dict[str, Any] = {"parameters": parameters, "other_parameters": others}
    results["text_table"] = plan_text_table(
        config, dataset.describe(args.data).prompts if args.data else args.prompts
    )
    _show_text_table(results["text_table"])
    training, sampling = (
        Planner(config, args.utilisation),
        SamplingPlanner(config, args.utilisation),
    )
    if topology:
        results |= training.plan(topology) | {"sampling": sampling.plan(topology)}
        _show(results)
    results["least_hardware"] = {
        family: {"training": training.least(family), "sampling": sampling.least(family)}
        for family in chips.CHIPS
    }
    if not results.get("fits"):
        _show_least(results["least_hardware"])
    if compiled:
        results["compiled"] = compiled
        for name, stage in compiled.items():
            print(f"\n{name}, compiled and not timed, for each chip:\n{tables.table(stage)}")
    if args.json:
        files.write_json(args.json, results)


if __name__ == "__main__":
    cli.run(main)
