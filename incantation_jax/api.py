"""Training and evaluation as functions. The commands `train` and `evaluate` do the same."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from incantation_jax.core.config import STAGES, load_config, settings_of, with_overrides
from incantation_jax.core.errors import unknown_name
from incantation_jax.core.paths import as_path
from incantation_jax.data import sources
from incantation_jax.evaluation import suite
from incantation_jax.evaluation.options import Options
from incantation_jax.runtime import chips, compilation_cache
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.training import pipeline

PathName = str | os.PathLike[str]


def fit(
    config: PathName | ConfigDict,
    workdir: PathName,
    *,
    settings: Mapping[str, object] | None = None,
    data: PathName | None = None,
    manifest: PathName | None = None,
    labels: PathName | None = None,
    stages: Sequence[str] = STAGES,
) -> WorldModel:
    """Trains `stages`, resuming what `workdir` holds, and returns the model of the last of them.

    `config` is a name, a path or a config, and `settings` override its fields by their dotted
    names. The data is a folder from `prepare`, a `manifest` of recordings, or the config's world.
    """
    chips.claim_gpu_memory()
    for stage in stages or [""]:
        if stage not in STAGES:
            raise unknown_name("stage", stage, STAGES)
    own = (
        ConfigDict(config.to_dict()) if isinstance(config, ConfigDict) else load_config(str(config))
    )
    checked = settings_of(with_overrides(own, [(n, str(v)) for n, v in (settings or {}).items()]))
    data_folder, *named = (as_path(each) if each else None for each in (data, manifest, labels))
    footage, folder = sources.footage_of(named[0], named[1], False), as_path(workdir)
    with compilation_cache.for_commands():
        pipeline.train(checked, folder, stages, data=data_folder, footage=footage)
    return pipeline.trained_model(checked, folder, max(stages, key=STAGES.index))


def score(
    model: WorldModel,
    out: PathName,
    *,
    parts: Collection[str] | None = None,
    seed: int = 0,
    baseline: WorldModel | None = None,
    manifest: PathName | None = None,
    labels: PathName | None = None,
    probes: PathName | None = None,
) -> dict[str, Any]:
    """Evaluates a model into the new folder `out`, and returns what its `results.json` holds."""
    asked, recordings, actions = (as_path(e) if e else None for e in (probes, manifest, labels))
    options = Options(seed, baseline, asked, recordings, parts=parts, labels=actions)
    return suite.evaluate(model, as_path(out), options)
