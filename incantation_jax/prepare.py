"""Turns labelled video, or a built-in world, into shards to train on."""

import argparse

from incantation_jax import cli
from incantation_jax.core.paths import as_path
from incantation_jax.data import preparation, sources


def flags() -> argparse.ArgumentParser:
    parser = cli.parser("prepare", __doc__)
    parser.add_argument("--out", type=as_path, required=True, help="the data folder to make")
    parser.add_argument("--manifest", type=as_path, help="JSON Lines; a built-in world needs none")
    cli.add_data_flags(parser)
    return parser


def main(argv: cli.Arguments = None) -> None:
    args, config = cli.parse_with_config(flags(), argv)
    footage = sources.footage_of(args.manifest, args.labels, args.skip_faulty)
    cli.join_hosts(args)
    preparation.prepare(config, args.out, footage)
    print(f"Data: {args.out}")


if __name__ == "__main__":
    cli.run(main)
