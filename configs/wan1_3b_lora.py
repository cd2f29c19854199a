"""A short run of adapters on Wan 2.1 T2V-1.3B, for one small card. The recipe is ours.

    python -m incantation_jax.train --config wan1_3b_lora --manifest captions.jsonl

By `plan`, it takes 4.2 hours on one L4 or 2.6 on one v5e, at 40% of peak. It has no result yet:
it has not run on Wan's trained weights, a GPU or a TPU. docs/wan.md says what has been checked.
"""

from ml_collections import ConfigDict

from incantation_jax.core.config import load_config


def get_config() -> ConfigDict:
    config, adapted = load_config("wan1_3b"), load_config("wan5b_lora")
    config.adapters.rank = 32
    config.teacher.update(steps=2000, batch=8, optimizer=adapted.teacher.optimizer)
    config.ode_init.update(steps=200, batch=8, optimizer=adapted.ode_init.optimizer)
    config.self_forcing.update(adapted.self_forcing, steps=300, batch=4)
    return config
