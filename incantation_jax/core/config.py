"""Config files and overrides, and how they become checked, frozen settings.

Config files build an ml-collections `ConfigDict`. All the code below the commands takes `Settings`.
"""

import ast
import runpy
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import pydantic
from ml_collections import ConfigDict

from incantation_jax.core import outside
from incantation_jax.core.errors import UserError, unknown_name
from incantation_jax.core.paths import absolute, as_path, local_path
from incantation_jax.core.section import described, fields, nested, range_of, tuples
from incantation_jax.core.settings import Settings

STAGES = ("teacher", "ode_init", "self_forcing")
CONDITIONERS = ("language", "action_id", "action_id_frozen", "action_id_trainable")
TAEHV_MODELS = {(16, 48): "taew2_2", (8, 16): "taew2_1"}  # By codec.stride and codec.channels.
_RUNTIME_SETTINGS = ("sampling.precision", "sampling.chips", "sampling.decoder", "codec.taehv_path")
FIELDS = dict(described(Settings))
DEFAULTS = dict(fields(Settings().to_dict()))
# These are stored only where they are set, so that a folder without them opens in version 0.3.0.
_OPTIONAL = {"pretrained.model", "windows.augmentations", "evaluation.judge"}
_OPTIONAL |= {f"{stage}.stage" for stage in STAGES}
_OPTIONAL |= {name for name in FIELDS if name.startswith("state.")}
_OPTIONAL |= {"adapters.rank", "teacher.noisings", "ode_init.noisings", "log.held_out_windows"}
_OPTIONAL |= {"self_forcing.scored_frames", "codec.block.encoder", "model.patch_height"}
_OPTIONAL |= {"data.crowded", "codec.block.decoder_steps", "mesh.cpu_bf16"}

type Config = Settings | ConfigDict
Overrides = Iterable[tuple[str, str]]
"""Dotted names, each with the text of its value."""


def default_config() -> ConfigDict:
    """Returns every setting at its default, for a config file to change. It takes no new names."""
    return ConfigDict(nested(DEFAULTS)).lock()


def is_of_machine(name: str) -> bool:
    """Whether a setting only says how one machine is to run the sampler."""
    return name.startswith("engine.") or name in _RUNTIME_SETTINGS


def flat(config: Config) -> dict[str, Any]:
    return dict(fields(config.to_dict()))


def to_store(config: Config) -> dict[str, Any]:
    """Leaves out a machine's own settings, which another machine might not be able to follow."""
    kept = ((n, v) for n, v in flat(config).items() if v != DEFAULTS.get(n) or n not in _OPTIONAL)
    return nested({name: value for name, value in kept if not is_of_machine(name)})


def _fault(name: str, value: Any, fault: Mapping[str, Any]) -> UserError:
    field, default = FIELDS[name], DEFAULTS[name]
    if fault["type"] == "literal_error":
        return unknown_name(name, str(value), get_args(field.annotation))
    if name.endswith(("entity_names", "wordings")):
        return UserError(f"{name} must be pairs of texts, such as (('boss_1', 'Ogre'),).")
    if fault["type"].startswith(("greater", "less", "finite")) and not isinstance(default, tuple):
        too_large = " and of an ordinary size" * fault["type"].startswith(("less_than", "finite"))
        return UserError(f"{name} must be {range_of(field)}{too_large}, not {value}.")
    return UserError(f"{name} takes a value of type {type(default).__name__}, not {value!r}.")


def _require_known(name: str) -> None:
    if name not in FIELDS:
        nearby = [other for other in FIELDS if other.startswith(name.partition(".")[0] + ".")]
        raise unknown_name("setting", name, nearby or FIELDS)


def settings_from(values: Mapping[str, Any], whole: bool = True) -> Settings:
    """Checks values under dotted names. Unless they must be `whole`, the rest take defaults."""
    for name in values:
        _require_known(name)
    missing = [n for n in FIELDS if not (n in values or n in _OPTIONAL or is_of_machine(n))]
    if whole and missing:
        raise UserError(f"The config lacks {missing[0]}.")
    try:
        settings = Settings.model_validate(nested(DEFAULTS | dict(values)))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(part for part in fault["loc"] if isinstance(part, str))
        raise _fault(name, values[name], fault) from None
    _check_together(settings)
    return settings


def settings_of(config: Config) -> Settings:
    return config if isinstance(config, Settings) else settings_from(flat(config))


def changed(config: Config, values: Mapping[str, Any]) -> Settings:
    """Returns a copy with other values under some dotted names."""
    return settings_from(flat(config) | dict(values))


def parsed(overrides: Overrides) -> dict[str, Any]:
    """Reads each override's text as a value of its setting's type."""
    values = {}
    for name, text in overrides:
        _require_known(name)
        kind = type(DEFAULTS[name])
        try:
            literal = tuples(ast.literal_eval(text)) if kind is tuple else text
            values[name] = pydantic.TypeAdapter(kind).validate_python(literal)
        except (ValueError, SyntaxError):
            raise UserError(
                f"{name} takes a value of type {kind.__name__}, not {text!r}."
            ) from None
    return values


def frame_sizes(config: Settings) -> list[tuple[int, int]]:
    """The height and width of the video, and then of the teacher's first steps if they differ."""
    low, size = config.teacher.low_resolution, (config.data.height, config.data.width)
    return list(dict.fromkeys([size, (low.height, low.width)] if low.steps else [size]))


def at_low_resolution(config: Settings) -> Settings:
    """Returns the settings under which the teacher takes its first steps."""
    low = config.teacher.low_resolution
    size = {"data.height": low.height, "data.width": low.width, "teacher.steps": low.steps}
    rate = {"teacher.optimizer.rate": low.rate, "teacher.optimizer.cooldown": 0.0}
    return changed(config, size | rate)


def _validate_codec(config: Settings) -> None:
    codec, decoder = config.codec, config.sampling.decoder
    if codec.kind == "taehv" and (codec.stride, codec.channels) not in TAEHV_MODELS:
        raise UserError(
            "codec.kind 'taehv' needs codec.stride 16 with codec.channels 48, or 8 with 16, "
            f"not {codec.stride} with {codec.channels}."
        )
    if codec.kind == "block" and (codec.taehv_path or decoder != "auto"):
        raise UserError(
            "TAEHV and Wan's VAE cannot decode codec.kind 'block', so sampling.decoder, "
            "codec.taehv_path and --tiny-decoder do not apply."
        )
    if codec.kind == "taehv" and decoder == "wan":
        raise UserError("sampling.decoder 'wan' needs codec.kind 'wan', which stores Wan's VAE.")


def _check_together(config: Settings) -> None:
    """Refuses settings that are each in range, and yet cannot be had together."""
    text, cell = config.text, config.codec.stride * config.model.patch
    tall = config.codec.stride * config.model.patch_height
    for height, width in frame_sizes(config):
        if tall and height % tall:
            raise UserError(
                f"The frame's height ({height}) must be a multiple of codec.stride times "
                f"model.patch_height, {tall}."
            )
        if height % (tall or cell) or width % cell:
            raise UserError(
                f"The frame's height and width ({height} and {width}) must be multiples of "
                f"codec.stride times model.patch, {cell}."
            )
    if not config.pretrained.folder and (config.codec.kind == "wan" or not text.encoder):
        raise UserError("Wan's VAE and text encoder come from pretrained.folder, which is empty.")
    _validate_codec(config)
    if text.tokens > config.model.text_length:
        raise UserError("text.tokens must not exceed model.text_length.")
    if text.conditioner not in CONDITIONERS and not outside.is_outside(text.conditioner):
        raise unknown_name("text.conditioner", text.conditioner, CONDITIONERS)
    if text.reworded and (text.conditioner != "language" or text.scope == "prompt"):
        raise UserError(
            "text.reworded needs the language conditioner, and a text.scope of sentence or bound."
        )
    if text.scope == "bound" and (text.tokens % 2 or config.model.text_length % 2):
        raise UserError("With bound text, text.tokens and model.text_length must be even.")
    if config.pretrained.folder and text.conditioner == "action_id_trainable":
        raise UserError("action_id_trainable adds a table that pretrained weights lack.")
    if config.pretrained.model and text.conditioner != "language":
        raise UserError("pretrained.model needs the language conditioner.")
    if config.adapters.rank and not (config.pretrained.folder or config.pretrained.model):
        raise UserError(
            "adapters.rank needs a base to adapt: pretrained.folder or pretrained.model."
        )
    noisings = max(config.teacher.noisings, config.ode_init.noisings)
    if config.ablation.text_on == "all" and (config.sampling.guidance != 1 or noisings > 1):
        raise UserError("ablation.text_on = all needs sampling.guidance = 1, and one noising.")


def config_file(name: str) -> Path:
    if name.endswith(".py") or local_path(name).is_file():
        return local_path(name)
    package = Path(__file__).parents[1]
    # The wheel carries the configs inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    known = {path.stem: path for path in sorted(folder.glob("*.py"))}
    if name not in known:
        raise unknown_name("config", name, known)
    return known[name]


def _run_config_file(path: Path) -> ConfigDict:
    if not path.is_file():
        raise UserError(f"The config file {path} does not exist.")
    try:
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:  # The file is the user's own code, so any fault in it is theirs.
        calls = traceback.extract_tb(error.__traceback__)
        lines = [f", line {call.lineno}" for call in calls if call.filename == str(path)]
        cause = " ".join(str(error).split())
        raise UserError(f"{path}{''.join(lines[-1:])}: {cause}") from None
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(), which returns a ConfigDict.")
    return config


def inputs_of(name: str, config: Settings) -> list[Path]:
    """A config's own file, and the folders that it names."""
    named = config.text.encoder, config.codec.taehv_path, *config.pretrained.to_dict().values()
    return [config_file(name), *map(as_path, filter(None, named))]


def _wans_encoder(folder: object) -> str:
    return str(absolute(as_path(str(folder)) / "text_encoder"))


def with_overrides(config: ConfigDict, overrides: Overrides = ()) -> ConfigDict:
    """Changes `config` in place, checks it, and says where its text encoder is."""
    values, before = parsed(overrides), flat(config)
    if "pretrained.folder" in values and before.get("text.encoder") == _wans_encoder(
        before.get("pretrained.folder")
    ):
        values = {"text.encoder": ""} | values  # A config that was loaded has already placed it.
    config.update_from_flattened_dict(values)
    settings_of(config)
    # A model folder remembers this, and may be opened from anywhere.
    if not config.text.encoder:
        config.text.encoder = _wans_encoder(config.pretrained.folder)
    elif (folder := local_path(config.text.encoder)).is_dir():
        config.text.encoder = str(folder.absolute())
    return config


def load_config(name: str, overrides: Overrides = ()) -> ConfigDict:
    """Returns the config of a name in configs/ or of a path, for a config file to build on."""
    return with_overrides(_run_config_file(config_file(name)), overrides)
