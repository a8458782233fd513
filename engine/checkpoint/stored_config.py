"""The config that weights record. A checkpoint may be someone else's file, so not all of its config is taken."""

import os
import re
from pathlib import Path
from typing import Any

import timm
from yacs.config import CfgNode

from vitkiln.config import (
    CODE_KEYS,
    SCHEMA,
    config_from_file,
    config_from_settings,
    config_values,
    merge,
    new_conflicts,
    provenance_of,
    read_settings,
    saved_values,
    with_settings,
    with_values,
)
from vitkiln.data.build import global_batch
from vitkiln.data.resolve import SETTLED_BY_DATA
from vitkiln.engine.checkpoint.files import newest_usable, read_stored_config
from vitkiln.models.published import read_description, timm_pretrained_cfg
from vitkiln.models.weights.names import BEST, WEIGHTS_SUFFIXES, find_weights, is_config_file, starting_weights
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.config.files import KEYS_THAT_NAME_CONFIGS, output_root, read_config_files, shipped_name
from vitkiln.utils.config.schema import Fact, Layer, Setting
from vitkiln.utils.config.validators import MODEL_BY_NAME, as_list, parse_yaml
from vitkiln.utils.errors import ConfigError, ModelError, differences, indented
from vitkiln.utils.log import log
from vitkiln.utils.storage.urls import is_bucket, is_url, unfollowed

Withheld = dict[str, str]  # The keys of a checkpoint that name code, and their values. They are never taken.

_FOLDER_NAMES = ("MODEL.NAME", "TAG")  # A checkpoint may supply them if they stay inside the output folder.
_DECIDED_BY_FOLDER = ("USE_WANDB", "TRAIN.KEEP_CHECKPOINTS")
# A resumed run takes these from its weights or its data again, unless a recipe sets them.
_FOLLOW_THE_INPUT = ("DATA.UNLABELLED", "DATA.MEAN_AND_STD_TYPE", "DATA.MEAN", "DATA.STD")


def config_from_weights(
    name: str, overrides: list[Setting], reader: WeightsReader, trains: bool = False
) -> tuple[CfgNode, Withheld]:
    """Return the config that `--resume NAME` means without `--cfg`.

    `name` is a run's folder or config, a checkpoint, an export or a published model. A caller that `trains` gets the
    config of a run's newest checkpoint, and any other that of its best.
    """
    overrides = [setting for setting in overrides if setting.origin != "--resume"]
    if is_config_file(name):
        return config_from_file(name, overrides + (_resume_flag(name) if trains else [])), {}

    source, run = find_weights(name, resuming=trains)
    path = (newest_usable(run, reader) if run and trains else None) or Path(source)
    if path.name == "model.safetensors":
        path = path.parent
    if trains or (path.is_file() and path.suffix.lower() != ".onnx"):
        settings, withheld = _trusted_settings(read_stored_config(str(path), reader), name, overrides)
        if not is_url(name):
            settings += _locate_run(Path(os.path.abspath(path.parent)), settings, name)
        elif trains:  # Other commands must work with a bucket that may only be read.
            settings += _locate_run_in_bucket(name if run else name.rpartition("/")[0], settings, name)
        settings += _decided_by_folder(settings + overrides) + overrides + _resume_flag(name)
        # Without its factory the stored model's keys need not fit together, and no command builds that model.
        return config_from_settings(name, settings, check_model="MODEL.FACTORY" not in withheld), withheld

    model, export = _find_export(path, reader) if path.exists() else (_published_model(name, path), None)
    if export is None:  # A model's name means its published weights, even if a run lies in its output folder.
        config = config_from_file(model, overrides)
        return with_values(config, {"MODEL.RESUME": starting_weights(config)}), {}
    return config_from_file(model, _input_of_export(export) + overrides + _resume_flag(str(path))), {}


def _resume_flag(name: str) -> list[Setting]:
    return SCHEMA.parse("MODEL.RESUME", name, "--resume", Layer.FLAG)


# ----------------------------------------------------------------------------------------------------------------------
# Exports and published models
# ----------------------------------------------------------------------------------------------------------------------
def _published_model(name: str, path: Path) -> str:
    """Return `timm:NAME` or `transformers:NAME` for a name that is no file."""
    if path.is_absolute() or path.suffix in WEIGHTS_SUFFIXES or (path.parent.name and path.parent.is_dir()):
        raise ModelError(f"There is no {name}.")
    if MODEL_BY_NAME.fullmatch(name):
        return name
    if not timm.is_model(name):
        raise ModelError(
            f"{name} is neither a file nor a model that timm knows. For a Hugging Face model, write transformers:{name}"
        )
    return f"timm:{name}"


def _find_export(path: Path, reader: WeightsReader) -> tuple[str, dict[str, Any] | None]:
    """Return the model's name and the export's description. A folder that transformers wrote has none."""
    if path.suffix.lower() == ".onnx":
        described = reader.read(path).contents
        library = "transformers" if described["vitkiln"].get("crop_rounds_down") else "timm"  # Whose crop it has.
        return f"{library}:onnx", described
    if not (described := read_description(path)):
        raise ModelError(f"{path} has neither {BEST} nor a readable config.json.")
    if "architecture" in described and described.get("model_type") != "timm_wrapper":
        return f"timm:local-dir:{path}", described
    if described.get("model_type", "vitkiln") == "vitkiln":
        raise ModelError(
            f"{path} does not say how to build its model. Give the config of its run too, as --cfg or `cfg`."
        )
    ours = described.get("vitkiln")
    return f"transformers:{path}", {"pretrained_cfg": ours["preprocessing"]} if ours else None


def _input_of_export(described: dict[str, Any]) -> list[Setting]:
    """Return the keys that decide the kind of input. The rest of the preprocessing follows the weights, as always."""
    values = {"DATA.IN_CHANS": timm_pretrained_cfg(described).get("input_size", [3])[0]}
    if naflex := described.get("vitkiln", {}).get("naflex"):
        values["DATA.NAFLEX.ENABLED"] = True
        values["DATA.NAFLEX.EVAL_SEQ_LEN"] = naflex["seq_len"]
        values["DATA.NAFLEX.PATCH_SIZE"] = naflex["patch_size"]
    return SCHEMA.parse_values(values, "the export", Layer.FILE)


# ----------------------------------------------------------------------------------------------------------------------
# A checkpoint in place of a config file
# ----------------------------------------------------------------------------------------------------------------------
def _trusted_settings(saved: str, origin: str, overrides: list[Setting]) -> tuple[list[Setting], Withheld]:
    """Return those settings of a saved config that are safe in someone else's file, and the code that it names."""
    tree = parse_yaml(saved, origin)
    if not isinstance(tree, dict):
        raise ConfigError(f"{origin} holds no config: pass --cfg too.")
    stored = [setting for name, raw in tree.items() for setting in SCHEMA.parse(name, raw, origin, Layer.SAVED)]
    data_paths = {Path(setting.value).resolve() for setting in stored + overrides if setting.key == "DATA.DATA_PATH"}
    trusted = Fact.SAFE if len(data_paths) > 1 else Fact.SAFE | Fact.SAFE_FOR_SAME_DATA
    overridden = {setting.key for setting in overrides}

    settings, withheld = [], {}
    for setting in stored:
        if setting.key in overridden and not isinstance(setting.value, dict):
            continue
        name, value = setting.key, _with_urls_unfollowed(setting.value)
        if _leads_to_code(name, value):
            withheld[name] = value
        elif SCHEMA.has(name, trusted) or (name in _FOLDER_NAMES and _stays_inside(value)):
            settings.append(setting._replace(value=value))
    return settings, withheld


def _stays_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts and "\0" not in name


def _with_urls_unfollowed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_urls_unfollowed, value))
    return unfollowed(value) if isinstance(value, str) else value


def _leads_to_code(name: str, value: Any) -> bool:
    """Return whether the key names code, or the config of a teacher that would be built by code."""
    if name in KEYS_THAT_NAME_CONFIGS:
        return any(map(_is_built_by_code, as_list(value)))
    return bool(value) and name in CODE_KEYS


def _is_built_by_code(teacher: str) -> bool:
    try:
        _, settings = read_settings(teacher)
        overlays = [setting.value for setting in settings if setting.key == "DEMO" and setting.value]
        if overlays:
            settings += read_config_files(Path(overlays[-1]), SCHEMA)
    except (ConfigError, OSError):  # A file that cannot be read runs nothing. Nor does a checkpoint.
        return False
    own_code = [name for name in CODE_KEYS if not SCHEMA.has(name, Fact.TEACHER_INHERITS)]
    return any(setting.value and setting.key in own_code for setting in settings)


def _locate_run(folder: Path, stored: list[Setting], origin: str) -> list[Setting]:
    """Make a checkpoint's folder the output, if that is still its run's. Otherwise it chooses no output."""
    if folder.name.startswith("previous_"):
        folder = folder.parent
    if not ((folder / "config.yaml").exists() and (folder / "metrics.jsonl").exists()) or len(folder.parts) < 3:
        return []
    name, tag = _name_and_tag(stored)
    if not name or output_root(str(folder), name, tag) == str(folder):  # The folder has been renamed.
        name, tag = folder.parts[-2:]
    located = {"OUTPUT": output_root(str(folder), name, tag), "MODEL.NAME": name, "TAG": tag}
    return [Setting(key, value, origin, Layer.SAVED) for key, value in located.items()]


def _locate_run_in_bucket(folder: str, stored: list[Setting], origin: str) -> list[Setting]:
    folder = re.sub(r"/previous_\d+$", "", folder)
    root = output_root(folder, *_name_and_tag(stored))
    return [Setting("OUTPUT", root, origin, Layer.SAVED)] if root != folder and is_bucket(root) else []


def _name_and_tag(settings: list[Setting]) -> tuple[str, str]:
    values = {setting.key: setting.value for setting in settings}
    return values.get("MODEL.NAME", ""), values.get("TAG", "")


def _decided_by_folder(settings: list[Setting]) -> list[Setting]:
    """Take what prunes or uploads a run from its folder, since a checkpoint's name and tag may select any run."""
    given = SCHEMA.defaults() | {setting.key: setting.value for setting in settings}
    file = Path(given["OUTPUT"], given["MODEL.NAME"], given["TAG"], "config.yaml")
    values = saved_values(file.read_text("utf-8")) if file.is_file() else {}
    decided = {name: values[name] for name in _DECIDED_BY_FOLDER if name in values}
    return SCHEMA.parse_values(decided, str(file), Layer.SAVED)


# ----------------------------------------------------------------------------------------------------------------------
# The config of a resumed run
# ----------------------------------------------------------------------------------------------------------------------
def describe_origins(config: CfgNode) -> dict[str, Any]:
    """Return the recipe in configs/ that the config builds on, if any, and the keys that the user has set."""
    provenance = provenance_of(config)
    recipes = list(dict.fromkeys(each.origin for each in provenance.settings if each.layer == Layer.RECIPE))
    return {
        "recipe": shipped_name(recipes[-1]) if recipes else "",
        "set by user": sorted(name for name, setting in provenance.given.items() if setting.layer in Layer.USER),
    }


def restore_config(config: CfgNode, checkpoint: dict[str, Any], origin: str) -> CfgNode:
    """Give the keys that affect the weights, and that the user has not set, the values of the resumed run."""
    provenance, stored, current = provenance_of(config), saved_values(checkpoint.get("config")), config_values(config)
    then, now = checkpoint.get("resolved", {}), describe_origins(config)
    if stored.get("MODEL.NAME") != config.MODEL.NAME or then.get("recipe") not in (None, "", now["recipe"]):
        return config
    stored = SCHEMA.defaults() | stored  # A run from before a key had its default, whatever today's recipe says.
    recipe = [setting for setting in provenance.settings if setting.layer == Layer.RECIPE]
    of_recipe = config_values(merge(provenance.file, recipe, {}))
    # The smallest kind of step has the global batch, which another batch size may give on another number of ranks.
    sizes = [size for size, _ in checkpoint.get("plan", {}).get("global batch (size, weight)", ())]

    def is_kept(name: str) -> bool:
        # A key that differs from the recipe's value without being set follows from one that the user has set.
        if name in now["set by user"] or current[name] != of_recipe[name] or name == "MODEL.NUM_CLASSES":
            return False
        if not SCHEMA.has(name, Fact.SAFE | Fact.SAFE_FOR_SAME_DATA) or SCHEMA.has(name, Fact.PER_MACHINE):
            return False
        if name in ("DATA.BATCH_SIZE", "TRAIN.ACCUMULATION_STEPS"):
            return global_batch(config) != min(sizes, default=0)
        if name in _FOLLOW_THE_INPUT:
            return name in provenance.given
        if SCHEMA.has(name, Fact.MAY_CHANGE):  # To leave out an earlier --only-cpu, say, is the user's own change.
            return name not in then.get("set by user", [name])
        if name in then.get("set by user", ()):
            return not config.TRAIN.ALLOW_CHANGES  # With that, the user has taken the setting back on purpose.
        return name != "TRAIN.EPOCHS"  # Editing that in a recipe extends the run.

    changes = differences(stored, current, "in the checkpoint")
    # A key that was set to its default is kept too, so that it does not begin to follow the others.
    candidates = [name for name in stored if name in changes or name in then.get("set by user", ())]
    kept = SCHEMA.checked({name: stored[name] for name in candidates if name in current and is_kept(name)}, origin)
    kept = {name: _with_urls_unfollowed(value) for name, value in kept.items()}
    while conflicts := new_conflicts(current, current | kept):  # The user's own change has made those impossible.
        blamed = (kept.keys() & conflicts[0][0]) or kept.keys()
        kept = {name: value for name, value in kept.items() if name not in blamed}
    if lines := [changes[name] for name in kept if name in changes and name not in SETTLED_BY_DATA]:
        log.warning(
            "These keys are now left to the recipe or the defaults, which give other values than this run began with. "
            f"It keeps the checkpoint's, unless you set them with --opts:{indented(lines)}"
        )
    return with_settings(config, [Setting(name, value, origin, Layer.RESUMED) for name, value in kept.items()])
