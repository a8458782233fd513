"""Validators turn what a user typed into a key's value.

Each takes text, or a list or dict of texts. If that is no valid value, it raises a ValueError that says what it
expected, in words that complete "... but must be".
"""

import ast
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from vitkiln.utils.errors import ConfigError
from vitkiln.utils.storage.urls import is_url, without_secrets

Validator = Callable[[Any], Any]
AUTO = "auto"


# Stands for the config of a pretrained model, wherever a config file may be named.
MODEL_BY_NAME = re.compile(r"(timm|transformers):\s*(\S.*)", re.IGNORECASE)

MAX_NESTING = 16
MAX_VALUES = 100_000


def is_none(raw: Any) -> bool:
    return isinstance(raw, str) and raw.strip().lower() in ("", "none", "null", "~")


def text(raw: Any) -> str:
    if not isinstance(raw, str):
        raise ValueError("one piece of text")
    return raw


def path(raw: Any) -> str:
    """Parse a path, or a URL, which loses any credentials here."""
    if is_none(raw):
        return ""
    return without_secrets(text(raw)) if is_url(raw) else str(Path(text(raw)).expanduser())


def paths(raw: Any) -> list[str]:
    """Parse one path or a list. Only brackets make a list, since a path may hold commas and spaces."""
    if isinstance(raw, str):
        raw = parse_yaml(raw, "--opts") if raw.lstrip().startswith("[") else [raw]
    return [name for name in list_of(path)(raw) if name]


def configs(raw: Any) -> str | list[str]:
    """Parse one config file or model name, or a list of several."""
    if isinstance(raw, str) and raw.lstrip().startswith("["):
        raw = parse_yaml(raw, "--opts")
    names = []
    for item in raw if isinstance(raw, list) else [raw]:
        if isinstance(item, dict) and len(item) == 1:  # YAML reads `timm: resnet18` as a mapping.
            item = "{}:{}".format(*next(iter(item.items())))
        if not isinstance(item, str) or item.lower().startswith(("hf-hub:", "hf_hub:")):
            raise ValueError("a config file, timm:NAME, transformers:NAME, or a list of those")
        if name := item.strip() if MODEL_BY_NAME.fullmatch(item.strip()) else path(item):
            names.append(name)
    return names if len(names) > 1 else "".join(names)


def as_list(value: str | list[str]) -> list[str]:
    """Return the value of `configs` or `one_or_more` as a list."""
    return value if isinstance(value, list) else [value] if value else []


def code_reference(raw: Any) -> str:
    if is_none(raw):
        return ""
    reference = text(raw).strip()
    if not re.fullmatch(r"[\w.]+(:[\w.]+)?", reference) or ".py:" in reference:
        raise ValueError("module:function, such as models.net:build for `build` in models/net.py")
    return reference


def regular_expression(raw: Any) -> str:
    try:
        re.compile(text(raw))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"a regular expression ({error})") from None
    return str(raw)


def name_pattern(raw: Any) -> str:
    if "{}" not in text(raw):
        raise ValueError("text with {} in it, such as '{}.jpeg'")
    return str(raw)


def prompt_templates(raw: Any) -> list[str]:
    if isinstance(raw, str):
        raw = parse_yaml(raw, "--opts") if raw.startswith("[") else [raw]
    if not raw or not isinstance(raw, list) or not all(isinstance(item, str) and "<>" in item for item in raw):
        raise ValueError("one or more texts that each hold <>")
    return raw


def boolean(raw: Any) -> bool:
    word = str(raw).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def number(low: float = 0, high: float = math.inf, *, above: bool = False, below: bool = False) -> Validator:
    """Accept a number from `low` to `high`. `above` excludes `low` itself, and `below` excludes `high`."""
    expected = f"a number {'above' if above else 'of at least'} {low:g}"
    if high < math.inf:
        expected += f" and {'below' if below else 'at most'} {high:g}"

    def parse(raw: Any) -> float:
        try:
            value = float(raw)
        except (TypeError, ValueError):
            raise ValueError(expected) from None
        if not (math.isfinite(value) and low <= value <= high) or (above and value == low) or (below and value == high):
            raise ValueError(expected)
        return value

    return parse


def integer(low: int = 1, high: int = 10**9) -> Validator:
    def parse(raw: Any) -> int:
        try:
            value = number(low, high)(raw)
        except ValueError:
            value = math.nan
        if not value.is_integer():
            raise ValueError(f"a whole number from {low} to {high}")
        return int(value)

    return parse


def auto_or(validator: Validator) -> Validator:
    def parse(raw: Any) -> Any:
        try:
            return AUTO if str(raw).strip().lower() == AUTO else validator(raw)
        except ValueError as expected:
            raise ValueError(f"auto or {expected}") from None

    return parse


def choice(*choices: Any) -> Validator:
    def parse(raw: Any) -> Any:
        for choice in choices:
            if str(raw).strip().lower() == str(choice):
                return choice
        raise ValueError("one of " + ", ".join(map(str, choices)))

    return parse


def one_or_more(*choices: str) -> Validator:
    """Accept one or more of the choices. A single one stays a string, as in `configs`."""

    def parse(raw: Any) -> str | list[str]:
        with suppress(ValueError):
            names: list[str] = list_of(choice(*choices))(raw)
            if 0 < len(names) == len(set(names)):
                return names if len(names) > 1 else names[0]
        raise ValueError(f"one of {', '.join(choices)}, or a list of different ones")

    return parse


def optional(validator: Validator) -> Validator:
    return lambda raw: None if is_none(raw) else validator(raw)


def list_of(validator: Validator, count: int | None = None) -> Validator:
    def parse(raw: Any) -> list[Any]:
        if isinstance(raw, str):
            items = re.findall(r"""(['"])(.*?)\1|([^\s,;()\[\]'"]+)""", raw)  # A quoted one may hold a space.
            raw = [] if is_none(raw) else [quoted or bare for _, quoted, bare in items]
        if not isinstance(raw, list) or count not in (None, len(raw)):
            raise ValueError(f"a list of {count} values" if count else "a list")
        try:
            return [validator(item) for item in raw]
        except ValueError as expected:
            raise ValueError(f"a list in which each value is {expected}") from None

    return parse


def per_channel(validator: Validator) -> Validator:
    def parse(raw: Any) -> list[Any]:
        values: list[Any] = list_of(validator)(raw)
        if len(values) not in (1, 3):
            raise ValueError("one value, or one for each of red, green and blue")
        return values

    return parse


def interval(validator: Validator) -> Validator:
    def parse(raw: Any) -> list[Any]:
        low, high = list_of(validator, 2)(raw)
        if low > high:
            raise ValueError("[low, high], the smaller first")
        return [low, high]

    return parse


def augment_policy(raw: Any) -> str:
    policy = "none" if is_none(raw) else text(raw).strip().lower()
    option = r"m\d+|n\d\d?|p(0(\.\d+)?|1(\.0+)?)|mstd\d+(\.\d+)?|mmax\d+|inc[01]|t(weights|3aw?)"
    if not re.fullmatch(rf"none|rand(-({option}))*|(v0r?|originalr?|3a)(-mstd\d+(\.\d+)?)?", policy):
        raise ValueError("none, v0, original or a RandAugment string such as rand-m9-mstd0.5-inc1")
    return policy


def optimizer_name(raw: Any) -> str:
    """Parse a name, or Swin's for one of apex's optimisers. The last of the rules checks that timm knows it."""
    name = text(raw).strip().lower()
    return {"fused_adam": "adamw", "fused_lamb": "lamb"}.get(name, name)


def loss_name(raw: Any) -> str:
    name = str(raw).strip().lower().replace("-", "_")
    other_names = {"ce": "cross_entropy", "asl": "asymmetric", "l2": "mse", "mae": "l1", "smooth_l1": "huber"}
    losses = choice("auto", "cross_entropy", "bce", "focal", "asymmetric", "mse", "l1", "huber")
    return str(losses(other_names.get(name, name)))


def focusing_exponent(raw: Any) -> float:
    """Accept 0, or 1 and more. In between, the gradient is infinite for a sample that is certain and right."""
    if 0 < (value := float(number()(raw))) < 1:
        raise ValueError("0, or a number of at least 1")
    return value


def class_weights(raw: Any) -> str | list[float] | list[list[Any]]:
    """Parse the classes' weights. A mapping becomes pairs, because a config's keys cannot be any text."""
    if isinstance(raw, str) and raw.lstrip().startswith(("{", "[[")):
        raw = parse_yaml(raw, "--opts")
    try:
        if isinstance(raw, dict) or (isinstance(raw, list) and raw and isinstance(raw[0], list)):
            return [[text(name), number()(weight)] for name, weight in dict(raw).items()]
        if isinstance(raw, str) and raw.strip().isalpha():
            return str(choice("balanced", "sqrt")(raw))
        return list(list_of(number())(raw))
    except (ValueError, TypeError):
        raise ValueError("balanced, sqrt, a list of numbers or a mapping such as {cat: 2}") from None


def name_patterns(raw: Any) -> list[str]:
    return [name.lower() if name.lower() in ("backbone", "first_half") else name for name in list_of(text)(raw)]


def _literal(raw: Any) -> Any:
    """Parse a value for code that is not ours. Its type is inferred from how it is written."""
    if isinstance(raw, dict):
        return {name: _literal(item) for name, item in raw.items()}
    if isinstance(raw, list):
        return [_literal(item) for item in raw]
    words = {"true": True, "false": False, "none": None, "null": None, "~": None}
    if raw.lower() in words:
        return words[raw.lower()]
    try:
        value = ast.literal_eval(raw)
    except (ValueError, SyntaxError):
        return raw
    if isinstance(value, tuple | list):
        return list(value)
    return value if isinstance(value, int | float | str) else raw


def mapping(raw: Any) -> dict[str, Any]:
    if isinstance(raw, str):
        raw = {} if is_none(raw) else parse_yaml(raw, "--opts")
    if not isinstance(raw, dict):
        raise ValueError("a mapping such as {depth: 6}")
    return dict(_literal(raw))


probability = number(0, 1)
below_one = number(0, 1, below=True)
positive = number(0, above=True)
seed = integer(0, 2**53)


def colour(raw: Any) -> list[int]:
    from PIL.ImageColor import getrgb

    with suppress(ValueError):
        return list(list_of(integer(0, 255), 3)(raw))
    with suppress(ValueError):
        return list(getrgb(text(raw).strip())[:3])
    raise ValueError("a colour, such as white, '#808080' or [255, 255, 255]")


def parse_yaml(source: str | bytes, origin: str) -> Any:
    """Read YAML as dicts, lists and untouched text, for each key's validator to convert.

    PyYAML's loaders would read `1e-3` as text and `007` as 7, and would accept a repeated key.
    """
    budget = iter(range(MAX_VALUES))  # Aliases can make a short file expand without bound.

    def build(node: yaml.Node, trail: tuple[str, ...]) -> Any:
        if len(trail) > MAX_NESTING or next(budget, None) is None:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*trail, "[]")) for item in node.value]
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            name = str(key.value)
            if name in mapping:
                raise ConfigError(f"{origin}, line {key.start_mark.line + 1}: duplicate key {'.'.join((*trail, name))}")
            mapping[name] = build(value, (*trail, name))
        return mapping

    try:
        root = yaml.compose(source, yaml.SafeLoader)
        return root and build(root, ())
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin}: not valid YAML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{origin}: more than {MAX_NESTING} levels of nesting or {MAX_VALUES} values") from None
