"""What a config key is, and how a name and a value that a user typed become a typed setting."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, NamedTuple

from vitkiln.utils.config.validators import Validator, is_none, mapping
from vitkiln.utils.errors import ConfigError

Values = dict[str, Any]  # By the keys' full names, such as `DATA.NAFLEX.ENABLED`.


class Fact(Flag):
    """What the rest of the code needs to know about a key. A key with no facts is treated with the most caution."""

    NONE = 0

    # `--resume` without `--cfg` reads the config stored in the checkpoint, which may be someone else's file.
    SAFE = auto()  # The checkpoint may supply this key.
    SAFE_FOR_SAME_DATA = auto()  # It may, unless a new data path is given.

    # Resuming with another value is refused unless `--allow-changes` is given, except for these.
    MAY_CHANGE = auto()  # It does not change what is learned, or its effect is compared instead of its value.
    NEVER_CHANGES = auto()  # Always refused: the optimiser's saved state holds the old value, which would win.

    PER_MACHINE = auto()  # The machines of one job may differ in it.
    TEACHER_INHERITS = auto()  # It says how this job runs, so a teacher takes the student's value.
    SCORED = auto()  # It changes what `--eval` measures, so another value gets a report of its own.


@dataclass(frozen=True)
class Key:
    default: Any
    validator: Validator
    facts: Fact
    help: str
    flag: str = ""  # The attribute of the parsed command line that sets it. A switch sets the opposite of the default.
    view: str = ""  # The stage of augmentation in which it decides a view that a logit store depends on.


class Layer(Flag):
    """Where a key's value comes from. `merge` in config.py has their order."""

    DEFAULT = auto()
    RECIPE = auto()  # A file in configs/.
    SAVED = auto()  # The config that a run saved, given as the config.
    FILE = auto()  # Any other config file.
    OPTS = auto()
    FLAG = auto()
    CODE = auto()  # A program has assigned it, or vitkiln has worked it out.
    RESUMED = auto()  # The checkpoint that a run resumes from.
    WEIGHTS = auto()  # What pretrained weights record of their input.

    USER = SAVED | FILE | OPTS | FLAG | CODE


class Setting(NamedTuple):
    key: str
    value: Any
    origin: str  # The file or flag that gave it, for messages.
    layer: Layer


class Schema:
    """All keys, by their full names such as `DATA.NAFLEX.ENABLED`."""

    def __init__(self) -> None:
        self.keys: dict[str, Key] = {}
        self.ignored: list[str] = []
        self.aliases: dict[str, str] = {}  # Other names that files and `--opts` may use.
        self._groups: set[str] = set()
        self._refused: dict[str, str] = {}

    def add(self, name: str, default: Any, validator: Validator, facts: Fact = Fact.NONE, **details: Any) -> None:
        self.keys[name] = Key(default, validator, facts, **details)
        self._groups |= {name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)}

    def ignore(self, name: str, default: Any, validator: Validator, **details: Any) -> None:
        """Add a key that does nothing. Setting it gets a warning, and no run saves it."""
        self.add(name, default, validator, Fact.MAY_CHANGE, **details)
        self.ignored.append(name)

    def refuse(self, family: str, *signs: str) -> None:
        """Give a family of models that we cannot train a clear error. A sign is a key, a group or `KEY=value`."""
        self._refused |= dict.fromkeys(signs, family)

    def has(self, name: str, fact: Fact) -> bool:
        return name in self.keys and bool(self.keys[name].facts & fact)

    def having(self, fact: Fact) -> list[str]:
        return [name for name in self.keys if self.has(name, fact)]

    def defaults(self) -> Values:
        return {name: key.default for name, key in self.keys.items()}

    def parse(self, typed_name: str, raw: Any, origin: str, layer: Layer) -> list[Setting]:
        """Return the settings in one entry of a file or of `--opts`. The entry may be a whole group."""
        typed_name = typed_name.strip()
        name = self.aliases.get(typed_name.upper(), typed_name.upper())
        for sign, family in self._refused.items():
            if f"{name}.".startswith(f"{sign}.") or f"{name}={raw}" == sign:
                raise ConfigError(f"{origin}: {name} belongs to {family}, which vitkiln does not train")

        if name in self._groups:
            if not isinstance(raw, dict) and not is_none(raw):
                raise ConfigError(f"{origin}: {name} is a group of keys, not a value")
            entries = raw.items() if isinstance(raw, dict) else ()
            return [each for leaf, value in entries for each in self.parse(f"{name}.{leaf}", value, origin, layer)]

        if name not in self.keys:
            # `MODEL.TIMM.ARGS.depth` sets one entry of a mapping. The entry's name keeps its letter case.
            for parent, key in self.keys.items():
                if key.validator is mapping and name.startswith(f"{parent}."):
                    return self.parse(parent, {typed_name[len(parent) + 1 :]: raw}, origin, layer)
            raise ConfigError(f"{origin}: unknown key {name}. Did you mean {self._nearest(name)}?")
        try:
            return [Setting(name, self.keys[name].validator(raw), origin, layer)]
        except ValueError as expected:
            raise ConfigError(f"{origin}: {name} is {raw!r}, but must be {expected}") from None

    def parse_values(self, values: Values, origin: str, layer: Layer) -> list[Setting]:
        """Return the settings for Python values, which are checked as if they had been typed."""
        return [each for name, value in values.items() for each in self.parse(name, as_typed(value), origin, layer)]

    def checked(self, values: Values, origin: str) -> Values:
        """Return the values as their keys' validators give them."""
        return {setting.key: setting.value for setting in self.parse_values(values, origin, Layer.CODE)}

    def _nearest(self, name: str) -> str:
        known = [*self.keys, *sorted(self._groups)]
        in_another_group = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
        return difflib.get_close_matches(name, in_another_group or known, n=1, cutoff=0)[0]

    def flatten(self, tree: Mapping[str, Any], prefix: str = "") -> Values:
        """Return the values of a nested config, by their keys' full names."""
        values: Values = {}
        for leaf, value in tree.items():
            if isinstance(value, dict) and prefix + leaf not in self.keys:
                values |= self.flatten(value, f"{prefix}{leaf}.")
            else:
                values[prefix + leaf] = _plain_copy(value)
        return values


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `Schema.flatten`."""
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *groups, leaf = name.split(".")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[leaf] = value
    return tree


def _plain_copy(value: Any) -> Any:
    """Copy a value, with dicts in place of YACS nodes and lists in place of tuples."""
    if isinstance(value, dict):
        return {name: _plain_copy(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(item) for item in value]
    return value


def as_typed(value: Any) -> Any:
    """Turn a Python value into the text, or the list or dict of texts, that validators expect."""
    if isinstance(value, dict):
        return {name: as_typed(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_typed(item) for item in value]
    return str(value)
