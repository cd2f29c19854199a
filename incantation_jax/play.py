"""Serves a model as a live game in the browser."""

from incantation_jax import cli
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import local_path
from incantation_jax.runtime import compilation_cache
from incantation_jax.server import hosting, playing, shelf
from incantation_jax.server.hall import Hall


def main(argv: cli.Arguments = None) -> None:
    flags = cli.parser("play", __doc__)
    cli.add_model_flags(flags)
    hosting.add_flags(flags, port=8765)
    add = flags.add_argument
    add("--players", type=int, default=8, help="the most games at once")
    add("--hit-points", type=int, help="each entity's; default 5 if the model can count, 0 is none")
    add("--games", type=local_path, help=f"where games are kept; default {shelf.default_folder()}")
    args, overrides = cli.parse_with_overrides(flags, argv)
    site = hosting.site_of(args)
    if args.players < 1:
        raise UserError("--players must be 1 or more.")
    model, folder = cli.load_model(args, overrides), args.games or shelf.default_folder()
    hall = Hall(model, cli.model_flags(args, overrides), folder, args.players, args.hit_points)
    hosting.serve(playing.application(hall, site), site)


if __name__ == "__main__":
    with compilation_cache.for_commands():
        cli.run(main)
