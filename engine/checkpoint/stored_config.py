"""The config in a checkpoint, which may be someone else's file: what of it is taken, and what is left out."""

import os
import re
from argparse import Namespace
from pathlib import Path

from yacs.config import CfgNode

from vitkiln.config import (
    SCHEMA,
    config_values,
    merge_settings,
    output_root,
    read_file,
    read_source,
)
from vitkiln.utils.config.files import read_flags, read_opts
from vitkiln.utils.config.rules import Values
from vitkiln.utils.config.schema import Fact, Setting
from vitkiln.utils.config.validators import as_list
from vitkiln.utils.config.yaml_text import parse_yaml
from vitkiln.utils.errors import ConfigError
from vitkiln.utils.storage.urls import is_bucket, is_url, unfollowed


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
