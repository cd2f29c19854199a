"""Writes settings.md and api.md from the code. Run it with `make docs`."""

import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import incantation_jax
from incantation_jax.core.config import DEFAULTS, FIELDS
from incantation_jax.core.section import range_of

_MADE = "<!-- Made from the code by `make docs`. -->"
_MEMBERS = {
    "WorldModel": "start resume nearest embed functional",
    "Session": "step first_frame latent prompts hit_points fork row rewind save",
    "Simulator": "play judge improvise",
    "World": "episodes opening judge",
    "Judge": "__call__",
    "Stage": "name starts_from flops draw init update weights score",
    "TeacherStage": "penalty",
    "Augmentation": "__call__",
    "Conditioner": "__call__ arrays accepts is_ready expect",
    "Observer": "__call__",
    "Tracker": "__call__",
    "Policy": "__call__",
    "Fight": "referee places tactic",
}
_GROUPS = {
    "Functions": "load widget fit score load_config default_config load_world write_video",
    "Models and sessions": "WorldModel Session Functional UserError",
    "For [extending](extending.md)": "Simulator Fight World Judge Stage TeacherStage OdeInitStage "
    "SelfForcingStage Augmentation Window Noised Conditioner Observer Tracker Policy Health",
}


def settings_page() -> Iterator[str]:
    yield f"# Settings\n\n{_MADE}\n\n[Configuration](configuration.md) says how to set these."
    for section, names in itertools.groupby(FIELDS, lambda name: name.partition(".")[0]):
        yield f"\n## `{section}`\n\n| Setting | Default | Range | Meaning |\n{'| --- ' * 4}|"
        for name in names:
            field, default = FIELDS[name], DEFAULTS[name]
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            allowed = ", ".join(f"`{each}`" for each in choices) or range_of(field)
            shown = "none" if default in ("", ()) else f"`{default}`"
            yield f"| `{name}` | {shown} | {allowed} | {field.description} |"


def _call(name: str, function: Any) -> str:
    if not inspect.isfunction(function):
        return f"`{name}`"
    plain = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return f"`{name.removesuffix('.__call__')}{inspect.Signature(plain)}`"


def _words(thing: Any, flatten: bool = False) -> str:
    words = inspect.getdoc(thing)
    assert words, f"{thing} has no docstring"
    return re.sub(r"\s+", " ", words) if flatten else words


def api_page() -> Iterator[str]:
    assert sorted(" ".join(_GROUPS.values()).split()) == sorted(incantation_jax.__all__)
    yield f"# Python API\n\n{_MADE}\n\nEach name is an attribute of `incantation_jax`."
    for title, names in _GROUPS.items():
        yield f"\n## {title}"
        for name in names.split():
            thing = getattr(incantation_jax, name)
            yield f"\n### {_call(name, thing)}\n\n{_words(thing)}" + "\n" * (name in _MEMBERS)
            for member in _MEMBERS.get(name, "").split():
                own = getattr(thing, member)
                label = name.lower() if member == "__call__" else member
                yield f"- {_call(label, own)}: {_words(own, flatten=True)}"


PAGES = {"settings.md": settings_page, "api.md": api_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text("\n".join(page()) + "\n", "utf-8")
