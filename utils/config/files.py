"""Settings from a config file and from the `BASE` files that it inherits, and from flags and `--opts`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitkiln.utils.config import validators
from vitkiln.utils.config.schema import Layer, Schema, Setting, as_typed
from vitkiln.utils.config.validators import MODEL_BY_NAME, as_list, is_none, parse_yaml
from vitkiln.utils.errors import ConfigError
from vitkiln.utils.storage.urls import is_url

SHIPPED = Path(__file__).resolve().parents[2] / "configs"
MAX_FILE_BYTES = 1 << 20
MAX_FILES = 64
KEYS_THAT_NAME_CONFIGS = ("DEMO", "DISTILL.TEACHER")  # In a file, their values are relative to that file.


def find_config_file(name: str | Path) -> Path:
    """Return the file of that name or, failing that, a shipped config, with or without its leading `configs/`."""
    path = Path(name).expanduser()
    for candidate in (path, SHIPPED / path, SHIPPED.parent / path):
        if candidate.is_file():
            return candidate
    shipped = [str(file.relative_to(SHIPPED)) for file in SHIPPED.rglob("*.yaml") if file.parent.name != "base"]
    raise ConfigError(f"{path}: no such config file. Shipped configs: {', '.join(sorted(shipped))}")


def shipped_name(origin: str) -> str:
    """Return the name in configs/ of a shipped recipe, and nothing for any other file."""
    file = Path(origin).resolve()
    return file.relative_to(SHIPPED).as_posix() if file.is_relative_to(SHIPPED) and file.is_file() else ""


def read_config_files(path: Path, schema: Schema) -> list[Setting]:
    """Return the settings of a file's `BASE` files, and then its own."""
    opened: list[Path] = []

    def read(file: Path, children: tuple[Path, ...]) -> list[Setting]:
        if file.resolve() in [child.resolve() for child in children]:
            raise ConfigError(f"{children[-1]}: BASE forms a cycle: {' -> '.join(map(str, (*children, file)))}")
        opened.append(file)
        if len(opened) > MAX_FILES:
            raise ConfigError(f"{path}: BASE draws in more than {MAX_FILES} files")
        tree = _read_tree(file, children[-1] if children else None)
        inherited = []
        for base in _pop_bases(tree, file):
            inherited += read(_relative_to(file, base), (*children, file))
        return inherited + _without_run_folder(_parse_tree(tree, file, schema))

    return read(path, ())


def _read_tree(path: Path, named_by: Path | None) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path}: a config file may hold at most {MAX_FILE_BYTES} bytes")
        tree = parse_yaml(path.read_bytes(), str(path)) or {}
    except OSError as error:
        where = f"{named_by}: BASE: " if named_by else ""
        raise ConfigError(f"{where}cannot read {path}: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise ConfigError(f"{path}: expected lines of `KEY: value`")
    return tree


def _pop_bases(tree: dict[str, Any], path: Path) -> list[str]:
    bases = []
    for name in [name for name in tree if name.upper() == "BASE"]:
        value = tree.pop(name)
        bases += value if isinstance(value, list) else [value]
    if not all(isinstance(base, str) for base in bases):
        raise ConfigError(f"{path}: BASE must be a file name or a list of file names")
    return [base for base in bases if not is_none(base)]


def _parse_tree(tree: dict[str, Any], path: Path, schema: Schema) -> list[Setting]:
    layer = Layer.RECIPE if shipped_name(str(path)) else Layer.FILE
    if "LOCAL_RANK" in tree:  # Every saved config has that key, and nobody writes it.
        layer = Layer.SAVED
    settings: dict[str, Setting] = {}
    for name, raw in tree.items():
        for key, value, origin, _ in schema.parse(name, raw, str(path), layer):
            if key in settings:
                # A mapping's entries may be given one by one. Anything else that comes twice is a mistake.
                earlier = settings[key].value
                if not isinstance(value, dict) or value.keys() & earlier.keys():
                    raise ConfigError(f"{path}: duplicate key {key}")
                value = earlier | value
            if value and key in KEYS_THAT_NAME_CONFIGS:
                names = [_named_in(path, name, layer) for name in as_list(value)]
                value = names if isinstance(value, list) else names[0]
            settings[key] = Setting(key, value, origin, layer)
    return list(settings.values())


def _named_in(config_file: Path, name: str, layer: Layer) -> str:
    """Return where the teacher or overlay that a file names is. A saved config has it as it was typed in `--opts`."""
    if MODEL_BY_NAME.fullmatch(name) or is_url(name):
        return name
    path = _relative_to(config_file, name)
    return name if layer == Layer.SAVED and not path.exists() else str(path.resolve())


def _without_run_folder(settings: list[Setting]) -> list[Setting]:
    """Take the model's name and the tag off a saved config's `OUTPUT`, so that they are not appended twice."""
    values = {setting.key: setting.value for setting in settings}
    if not values.get("MODEL.NAME") or "OUTPUT" not in values:
        return settings
    root = output_root(values["OUTPUT"], values["MODEL.NAME"], values.get("TAG", ""))
    return [setting._replace(value=root) if setting.key == "OUTPUT" else setting for setting in settings]


def output_root(output: str, model_name: str, tag: str) -> str:
    """Return `OUTPUT` as the user gave it. In a loaded config it has the model's name and the tag appended."""
    parts, run_parts = Path(output).parts, Path(model_name, tag).parts
    if parts[-len(run_parts) :] != run_parts:
        return output
    return validators.path(str(Path(*parts[: -len(run_parts)])))


def _relative_to(config_file: Path, name: str) -> Path:
    """Find a file that a config names: relative to that config or, if it is not there, a shipped one."""
    path = config_file.parent / Path(name).expanduser()
    return SHIPPED / name if not path.exists() and (SHIPPED / name).is_file() else path


def read_flags(args: Namespace, schema: Schema) -> list[Setting]:
    """Return the settings of `--opts` and then of the flags, which therefore win. `args` may lack any of them."""
    settings = read_opts(getattr(args, "opts", None) or [], schema)
    for name, key in schema.keys.items():
        value = getattr(args, key.flag, None) if key.flag else None
        if isinstance(key.default, bool):
            value = not key.default if value else None
        if value not in (None, ""):
            settings += schema.parse(name, str(value), "--" + key.flag.replace("_", "-"), Layer.FLAG)
    return settings


def read_opts(opts: Sequence[Any], schema: Schema) -> list[Setting]:
    """Return the settings of `KEY VALUE` pairs or `KEY=VALUE` words."""
    settings: list[Setting] = []
    words = iter(opts)
    for word in words:
        name, equals, raw = str(word).partition("=")
        try:
            settings += schema.parse(name, raw if equals else as_typed(next(words)), "--opts", Layer.OPTS)
        except StopIteration:
            raise ConfigError(f"--opts: {name} has no value. Give KEY VALUE pairs, and quote a list") from None
    return settings
