"""The config that weights record. A checkpoint may be someone else's file, so not all of its config is taken."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from yacs.config import CfgNode

from vitkiln.config import (
    SCHEMA,
    config_values,
    get_config,
    merge_settings,
    new_conflicts,
    output_root,
    provenance_of,
    read_file,
    read_source,
    recipe_values,
    with_values,
)
from vitkiln.data.build import global_batch
from vitkiln.data.resolve import SETTLED_BY_DATA
from vitkiln.engine.checkpoint.files import (
    newest_usable,
    read_stored_config,
)
from vitkiln.models.weights.names import (
    BEST,
    WEIGHTS_SUFFIXES,
    find_weights,
    is_config_file,
    run_folder,
    starting_weights,
)
from vitkiln.models.weights.read import WeightsReader, read_description, timm_pretrained_cfg
from vitkiln.utils.config.files import read_flags, read_opts, shipped_name
from vitkiln.utils.config.rules import Values
from vitkiln.utils.config.schema import Fact, Setting
from vitkiln.utils.config.validators import MODEL_BY_NAME, as_list
from vitkiln.utils.config.yaml_text import parse_yaml
from vitkiln.utils.errors import (
    ConfigError,
    ModelError,
    differences,
    indented,
)
from vitkiln.utils.log import log
from vitkiln.utils.storage.urls import is_bucket, is_url, unfollowed


def config_of_weights(args: Namespace, reader: WeightsReader) -> tuple[CfgNode, dict[str, str]]:
    """From `args.cfg` if there is one, else from `args.resume`. The second result is as in `config_from_checkpoint`."""
    name, trains = args.resume, getattr(args, "command", "") == "train"

    def config_with(cfg: str, resume: str = name, opts: Sequence[Any] = ()) -> CfgNode:
        return get_config(Namespace(**vars(args) | {"cfg": cfg, "resume": resume, "opts": [*opts, *(args.opts or ())]}))

    def published(cfg: str) -> CfgNode:
        """A model's name means its published weights, even if a run lies in its output folder."""
        config = config_with(cfg, "")
        return with_values(config, {"MODEL.RESUME": starting_weights(config)})

    def in_its_folder(config: CfgNode) -> CfgNode:
        """A run's saved config continues the run beside it, even if that has been moved or copied."""
        is_moved = (
            trains and not is_url(config.OUTPUT) and run_folder(config).resolve() != Path(config.OUTPUT).resolve()
        )
        return with_values(config, {"OUTPUT": str(run_folder(config))}) if is_moved else config

    if args.cfg or not name:
        return in_its_folder(config_with(args.cfg)), {}
    if is_config_file(name):
        return in_its_folder(config_with(name, name if trains else "")), {}
    source, run = find_weights(name, resuming=trains)
    path = (newest_usable(run, reader) if run and trains else None) or Path(source)
    if path.name == "model.safetensors":
        path = path.parent
    if trains or (path.is_file() and path.suffix.lower() != ".onnx"):
        folder = (name if run else name.rpartition("/")[0]) if is_url(name) else path.parent
        return config_from_checkpoint(read_stored_config(str(path), reader), args, folder)

    if not path.exists():
        if path.is_absolute() or path.suffix in WEIGHTS_SUFFIXES or (path.parent.name and path.parent.is_dir()):
            raise ModelError(f"There is no {name}.")
        if not MODEL_BY_NAME.fullmatch(name) and not timm.is_model(name):
            raise ModelError(
                f"{name} is neither a file nor a model that timm knows. For a Hugging Face model, write "
                f"transformers:{name}"
            )
        return published(name if MODEL_BY_NAME.fullmatch(name) else f"timm:{name}"), {}
    if path.suffix.lower() == ".onnx":
        described = reader.read(path).contents
        library = "transformers" if described["vitkiln"].get("crop_rounds_down") else "timm"  # Whose crop it has.
        return config_with(f"{library}:onnx", str(path), _input_of_export(described)), {}

    if not (described := read_description(path)):
        raise ModelError(f"{path} has neither {BEST} nor a readable config.json.")
    if "architecture" in described and described.get("model_type") != "timm_wrapper":
        return config_with(f"timm:local-dir:{path}", str(path), _input_of_export(described)), {}
    if described.get("model_type", "vitkiln") != "vitkiln":
        if ours := described.get("vitkiln"):
            return config_with(
                f"transformers:{path}", str(path), _input_of_export({"pretrained_cfg": ours["preprocessing"]})
            ), {}
        return published(f"transformers:{path}"), {}
    raise ModelError(f"{path} does not say how to build its model. Give the config of its run too, as --cfg or `cfg`.")


def _input_of_export(described: dict[str, Any]) -> list[Any]:
    """The keys that decide the kind of input. The rest of the preprocessing follows the weights, as always."""
    opts = ["DATA.IN_CHANS", timm_pretrained_cfg(described).get("input_size", [3])[0]]
    if naflex := described.get("vitkiln", {}).get("naflex"):
        opts += ["DATA.NAFLEX.ENABLED", True, "DATA.NAFLEX.EVAL_SEQ_LEN", naflex["seq_len"]]
        opts += ["DATA.NAFLEX.PATCH_SIZE", naflex["patch_size"]]
    return opts


def config_from_checkpoint(dumped: str, args: Namespace, folder: str | Path) -> tuple[CfgNode, dict[str, str]]:
    """Like `get_config`, with the config stored in the checkpoint of `args.resume`, which lies in `folder`.

    A checkpoint never chooses code to import. The second result has the keys that were left out for that reason,
    with their stored values, so that the caller can say what to pass.
    """
    overrides = read_flags(args, SCHEMA)
    overridden = {setting.key for setting in overrides}
    tree = parse_yaml(dumped, args.resume)
    if not isinstance(tree, dict):
        raise ConfigError(f"{args.resume} holds no config: pass --cfg too.")
    stored = [setting for name, raw in tree.items() for setting in SCHEMA.parse(name, raw, args.resume)]
    data_paths = {Path(value).resolve() for name, value, _ in stored + overrides if name == "DATA.DATA_PATH"}
    trusted = Fact.SAFE if len(data_paths) > 1 else Fact.SAFE | Fact.SAFE_FOR_SAME_DATA

    settings, withheld = [], {}
    for setting in stored:
        if setting.key in overridden and not isinstance(setting.value, dict):
            continue
        setting = _with_urls_unfollowed(setting)
        if _leads_to_code(setting):
            withheld[setting.key] = setting.value
        elif SCHEMA.has(setting.key, trusted) or (
            SCHEMA.has(setting.key, Fact.SAFE_IF_PLAIN) and _is_plain(setting.value)
        ):
            settings.append(setting)
    values = {name: value for name, value, _ in settings}
    if not is_url(folder):
        settings += _locate_run(Path(os.path.abspath(folder)), values, args.resume)
    elif getattr(args, "command", "") == "train":  # Other commands must work with a bucket that may only be read.
        settings += _locate_run_in_bucket(str(folder), values, args.resume)
    settings += _decided_by_folder({name: value for name, value, _ in settings + overrides})
    # Without its factory the stored model's keys need not fit together, and no command builds that model.
    return merge_settings(args.resume, settings, overrides, check_model="MODEL.FACTORY" not in withheld), withheld


def _is_plain(name: str) -> bool:
    """Whether a folder of this name stays inside the folder that it is appended to."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts and "\0" not in name


def _locate_run(folder: Path, stored: Values, origin: str) -> list[Setting]:
    """A checkpoint does not choose where we write. But if it still lies in its run's folder, that is the output."""
    if folder.name.startswith("previous_"):
        folder = folder.parent
    if not ((folder / "config.yaml").exists() and (folder / "metrics.jsonl").exists()) or len(folder.parts) < 3:
        return []
    name, tag = stored.get("MODEL.NAME", ""), stored.get("TAG", "")
    if not name or output_root(str(folder), name, tag) == str(folder):  # The folder has been renamed.
        name, tag = folder.parts[-2:]
    located = {"OUTPUT": output_root(str(folder), name, tag), "MODEL.NAME": name, "TAG": tag}
    return [Setting(key, value, origin) for key, value in located.items()]


def _locate_run_in_bucket(folder: str, stored: Values, origin: str) -> list[Setting]:
    folder = re.sub(r"/previous_\d+$", "", folder)
    root = output_root(folder, stored.get("MODEL.NAME", ""), stored.get("TAG", ""))
    return [Setting("OUTPUT", root, origin)] if root != folder and is_bucket(root) else []


def _decided_by_folder(given: Values) -> list[Setting]:
    """A checkpoint's name and tag may select one of the user's runs. It must not prune or upload that run."""
    parts = (given.get(name, SCHEMA.keys[name].default) for name in ("OUTPUT", "MODEL.NAME", "TAG"))
    saved = Path(*parts, "config.yaml")
    values = config_values(saved.read_text("utf-8")) if saved.is_file() else {}
    names = [name for name in SCHEMA.having(Fact.FOLDER_WINS) if name in values]
    return read_opts([word for name in names for word in (name, values[name])], SCHEMA, str(saved))


def _with_urls_unfollowed(setting: Setting) -> Setting:
    if isinstance(setting.value, list):
        return setting._replace(value=[unfollowed(each) if isinstance(each, str) else each for each in setting.value])
    return setting._replace(value=unfollowed(setting.value)) if isinstance(setting.value, str) else setting


def _leads_to_code(setting: Setting) -> bool:
    """Whether the setting names code, or the config of a teacher that would be built by code."""
    if SCHEMA.has(setting.key, Fact.NAMES_CONFIG):
        return any(map(_is_built_by_code, as_list(setting.value)))
    return bool(setting.value) and SCHEMA.has(setting.key, Fact.NAMES_CODE)


def _is_built_by_code(teacher: str) -> bool:
    try:
        _, settings = read_source(teacher)
        for overlay in [value for name, value, _ in settings if name == "DEMO" and value][-1:]:
            settings += read_file(Path(overlay))
    except (ConfigError, OSError):  # A file that cannot be read runs nothing. Nor does a checkpoint.
        return False
    return any(
        value and SCHEMA.has(name, Fact.NAMES_CODE) and not SCHEMA.has(name, Fact.TEACHER_INHERITS)
        for name, value, _ in settings
    )


def describe_origins(config: CfgNode) -> dict[str, Any]:
    """The recipe in configs/ that the config builds on, if any, and the keys that the user has set."""
    provenance = provenance_of(config)
    origins, settings = (provenance.origins, provenance.settings) if provenance else ({}, [])
    recipes = ["", *filter(None, map(shipped_name, dict.fromkeys(setting.origin for setting in settings)))]
    return {"recipe": recipes[-1], "set by user": sorted(name for name in origins if not shipped_name(origins[name]))}


def restore_config(config: CfgNode, checkpoint: dict[str, Any], origin: str) -> CfgNode:
    """Gives the keys that affect the weights, and that the user has not set, the values of the resumed run."""
    provenance, stored = provenance_of(config), _stored_values(checkpoint)
    then, now = checkpoint.get("resolved", {}), describe_origins(config)
    if (
        provenance is None
        or stored.get("MODEL.NAME") != config.MODEL.NAME
        or then.get("recipe") not in (None, "", now["recipe"])
    ):
        return config
    current, of_recipe = config_values(config), recipe_values(provenance)
    changes = differences(stored, current, "in the checkpoint")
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
        if SCHEMA.has(name, Fact.FOLLOWS_INPUT):
            return name in provenance.origins
        if SCHEMA.has(name, Fact.MAY_CHANGE):  # To leave out an earlier --only-cpu, say, is the user's own change.
            return name not in then.get("set by user", [name])
        if name in then.get("set by user", ()):
            return not config.TRAIN.ALLOW_CHANGES  # With that, the user has taken the setting back on purpose.
        return name != "TRAIN.EPOCHS"  # Editing that in a recipe extends the run.

    pairs = [word for name in changes if is_kept(name) for word in (name, stored[name])]
    kept = {name: value for name, value, _ in read_opts(pairs, SCHEMA, origin)}
    while conflicts := new_conflicts(config, kept):  # The user's own change has made those values impossible.
        blamed = (kept.keys() & conflicts[0][0]) or kept.keys()
        kept = {name: value for name, value in kept.items() if name not in blamed}
    if lines := [changes[name] for name in kept if name not in SETTLED_BY_DATA]:
        log.warning(
            "These keys are now left to the recipe or the defaults, which give other values than this run began with. "
            f"It keeps the checkpoint's, unless you set them with --opts:{indented(lines)}"
        )
    return with_values(config, kept)


def _stored_values(checkpoint: dict[str, Any]) -> Values:
    return config_values(str(checkpoint.get("config")))
