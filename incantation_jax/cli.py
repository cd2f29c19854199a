"""What the commands share: their flags for a config, and how they end on a user's mistake."""

import argparse
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from incantation_jax.core.config import load_config, settings_of
from incantation_jax.core.errors import Stopped, UserError
from incantation_jax.core.paths import as_path
from incantation_jax.core.settings import Settings

if TYPE_CHECKING:
    from incantation_jax.streaming.world_model import WorldModel

Arguments = Sequence[str] | None
_OVERRIDE = "--config."


def parser(verb: str, description: str | None) -> argparse.ArgumentParser:
    name = f"python -m incantation_jax.{verb}"
    return argparse.ArgumentParser(name, description=description, allow_abbrev=False)


def parse_with_config(
    flags: argparse.ArgumentParser, argv: Arguments
) -> tuple[argparse.Namespace, Settings]:
    """Adds `--config` to `flags`, and parses."""
    flags.add_argument(
        "--config",
        required=True,
        help="a name in configs/, or a path; --config.a.b=value overrides a field",
    )
    args, overrides = parse_with_overrides(flags, argv)
    return args, settings_of(load_config(args.config, overrides))


def parse_with_overrides(
    flags: argparse.ArgumentParser, argv: Arguments
) -> tuple[argparse.Namespace, list[tuple[str, str]]]:
    """The flags, and each `--config.a.b=value` as its name and text."""
    words, overrides, others = iter(sys.argv[1:] if argv is None else argv), [], []
    for word in words:
        if word.startswith(_OVERRIDE):
            name, equals, value = word.removeprefix(_OVERRIDE).partition("=")
            text = value if equals else next(words, None)
            if text is None:
                raise UserError(f"{word} needs a value, as in {word}=VALUE.")
            overrides.append((name, text))
        else:
            others.append(word)
    return flags.parse_args(others), overrides


def add_model_flags(flags: argparse.ArgumentParser) -> None:
    flags.epilog = (
        "--config.a.b=value changes the sampling, engine, context, ablation or evaluation."
    )
    add = flags.add_argument
    add("--model", required=True, help="a model folder, a hub id, or `duel` or `arena`, which ship")
    add("--text-encoder", help="where the model's text encoder is, if it has moved")
    add("--trust-code", action="store_true", help="import the code that the model's folder names")
    add("--tiny-decoder", help="a local TAEHV file to decode with, in place of the download")


def load_model(args: argparse.Namespace, overrides: Sequence[tuple[str, str]]) -> "WorldModel":
    from incantation_jax.streaming import loading  # Commands that only read text need no JAX.

    return loading.load(
        args.model,
        text_encoder=args.text_encoder,
        tiny_decoder=args.tiny_decoder,
        settings=dict(overrides),
        trust_code=args.trust_code,
    )


def model_flags(args: argparse.Namespace, overrides: Sequence[tuple[str, str]]) -> list[str]:
    """The words that open the same model in another command, from any folder."""
    from incantation_jax.weights.model_folder import lasting_name

    named = {"model": args.model, "text-encoder": args.text_encoder}
    named["tiny-decoder"] = args.tiny_decoder
    words = [w for flag, name in named.items() if name for w in (f"--{flag}", lasting_name(name))]
    return (
        words + ["--trust-code"] * args.trust_code + [f"{_OVERRIDE}{n}={v}" for n, v in overrides]
    )


def add_data_flags(flags: argparse.ArgumentParser) -> None:
    """Adds those that `prepare` and `train` share: for labels, and for several hosts."""
    flags.add_argument(
        "--labels", type=as_path, help="the label map of a manifest's logs or action tables"
    )
    flags.add_argument("--skip-faulty", action="store_true", help="leave out faulty recordings")

    add = flags.add_argument_group("on several hosts, each running the same command").add_argument
    add("--distributed", action="store_true", help="find the others on a TPU pod or in Slurm")
    add("--coordinator", metavar="ADDRESS:PORT", help="or else: where host 0 listens")
    add("--hosts", type=int, help="how many there are")
    add("--host-index", type=int, help="which this is, from 0")


def join_hosts(args: argparse.Namespace) -> None:
    from incantation_jax.runtime import (
        hosts,  # Here, since commands that only read text need no JAX.
    )

    named = args.coordinator, args.hosts, args.host_index
    if named != (None, None, None):
        if None in named or not 0 <= args.host_index < args.hosts:
            raise UserError("Give --coordinator, --hosts and a --host-index below it, all three.")
        hosts.join(*named)
    elif args.distributed:
        hosts.join(*named)


class _NoRepeatedWarnings:
    def __init__(self) -> None:
        self._shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_new = record.getMessage() not in self._shown
        self._shown.add(record.getMessage())
        return is_new


def run(main: Callable[[], None]) -> None:
    log = logging.getLogger("incantation_jax")
    log.addHandler(handler := logging.StreamHandler())
    handler.addFilter(_NoRepeatedWarnings())
    log.setLevel(logging.INFO)
    log.propagate = False
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    gc.freeze()  # Full collections would otherwise traverse every imported object, many times.
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except UserError as error:
        sys.exit(f"error: {error}")
    except Stopped as reason:
        print(reason, file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}"
        )
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
