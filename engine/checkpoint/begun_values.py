"""A resumed run keeps the values that it began with, even if a shipped recipe or a default has changed since."""

from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, new_conflicts, provenance_of, recipe_values, with_values
from vitkiln.data.build import global_batch
from vitkiln.utils.config.files import shipped_name
from vitkiln.utils.config.flags import read_opts
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.log import log
from vitkiln.utils.messages import differences, indented

_BATCH_KEYS = ("DATA.BATCH_SIZE", "TRAIN.ACCUMULATION_STEPS")


def describe_origins(config: CfgNode) -> dict[str, Any]:
    """The shipped recipe that the config builds on, if any, and the keys that the user has set."""
    provenance = provenance_of(config)
    origins, settings = (provenance.origins, provenance.settings) if provenance else ({}, [])
    recipes = ["", *filter(None, map(shipped_name, dict.fromkeys(setting.origin for setting in settings)))]
    return {"recipe": recipes[-1], "set by user": sorted(name for name in origins if not shipped_name(origins[name]))}


def keep_begun_values(config: CfgNode, checkpoint: dict[str, Any], origin: str) -> CfgNode:
    """What the user has set stays as it is, and is compared with the checkpoint later."""
    provenance, stored = provenance_of(config), config_values(str(checkpoint.get("config")))
    then, now = checkpoint.get("resolved", {}), describe_origins(config)
    is_same_recipe = stored.get("MODEL.NAME") == config.MODEL.NAME and then.get("recipe") in (None, "", now["recipe"])
    if provenance is None or not is_same_recipe:
        return config
    current, of_recipe = config_values(config), recipe_values(provenance)
    changes = differences(stored, current, "in the checkpoint")

    def is_kept(name: str) -> bool:
        # A key that differs from the recipe's value without being set follows from one that the user has set.
        if name in now["set by user"] or current[name] != of_recipe[name] or name == "MODEL.NUM_CLASSES":
            return False
        if not SCHEMA.has(name, Fact.SAFE | Fact.SAFE_FOR_SAME_DATA) or SCHEMA.has(name, Fact.PER_MACHINE):
            return False
        if name in _BATCH_KEYS:  # On another number of ranks, the recipe's own value may give the same global batch.
            return _global_batch_differs(config, checkpoint)
        if config.TRAIN.ALLOW_CHANGES and name in then.get("set by user", ()):
            return False  # The user has taken a setting back on purpose.
        is_in_recipe = name in provenance.origins
        if SCHEMA.has(name, Fact.FOLLOWS_INPUT):
            return is_in_recipe
        if SCHEMA.has(name, Fact.MAY_CHANGE):  # To leave out an earlier --only-cpu, say, is the user's own change.
            return name not in then["set by user"] if "set by user" in then else is_in_recipe
        return True

    pairs = [word for name in changes if is_kept(name) for word in (name, stored[name])]
    kept = {name: value for name, value, _ in read_opts(pairs, SCHEMA, origin)}
    while conflicts := new_conflicts(config, kept):  # The user's own change has made those values impossible.
        blamed = (kept.keys() & conflicts[0][0]) or kept.keys()
        kept = {name: value for name, value in kept.items() if name not in blamed}
    if kept:
        log.warning(
            "These keys are now left to the recipe or the defaults, which give other values than this run began with. "
            f"It keeps the checkpoint's, unless you set them with --opts:{indented(changes[name] for name in kept)}"
        )
    return with_values(config, kept)


def _global_batch_differs(config: CfgNode, checkpoint: dict[str, Any]) -> bool:
    """The smallest kind of step has the global batch."""
    kinds = checkpoint.get("plan", {}).get("global batch (size, weight)", [])
    return global_batch(config) not in [size for size, _ in sorted(kinds)[:1]]
