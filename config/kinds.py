"""The types of keys. Each takes text, or a list of texts, and raises ValueError with what it expected."""

import ast
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .plain_yaml import parse_yaml

Kind = Callable[[Any], Any]


def is_none(raw: Any) -> bool:
    return isinstance(raw, str) and raw.strip().lower() in ("", "none", "null", "~")


def text(raw: Any) -> str:
    if not isinstance(raw, str):
        raise ValueError("one piece of text")
    return raw


def path(raw: Any) -> str:
    return "" if is_none(raw) else str(Path(text(raw)).expanduser())


def pattern(raw: Any) -> str:
    if "{}" not in text(raw):
        raise ValueError("text with {} in it, such as '{}.jpeg'")
    return str(raw)


def templates(raw: Any) -> list[str]:
    if isinstance(raw, str):
        raw = parse_yaml(raw, "--opts") if raw.startswith("[") else [raw]
    if not raw or not isinstance(raw, list) or not all(isinstance(each, str) and "<>" in each for each in raw):
        raise ValueError("one or more texts that each hold <>")
    return raw


def switch(raw: Any) -> bool:
    word = str(raw).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def number(low: float = 0, high: float = math.inf, *, above: bool = False, below: bool = False) -> Kind:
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


def whole(low: int = 1, high: int = 10**9) -> Kind:
    def parse(raw: Any) -> int:
        try:
            value = number(low, high)(raw)
        except ValueError:
            value = math.nan
        if not value.is_integer():
            raise ValueError(f"a whole number from {low} to {high}")
        return int(value)

    return parse


def choice(*choices: Any) -> Kind:
    def parse(raw: Any) -> Any:
        for choice in choices:
            if str(raw).strip().lower() == str(choice):
                return choice
        raise ValueError("one of " + ", ".join(map(str, choices)))

    return parse


def optional(kind: Kind) -> Kind:
    return lambda raw: None if is_none(raw) else kind(raw)


def several(kind: Kind, count: int | None = None) -> Kind:
    def parse(raw: Any) -> list[Any]:
        if isinstance(raw, str):
            raw = [] if is_none(raw) else re.findall(r"[^\s,;()\[\]]+", raw)
        if not isinstance(raw, list) or count not in (None, len(raw)):
            raise ValueError(f"a list of {count} values" if count else "a list")
        try:
            return [kind(item) for item in raw]
        except ValueError as expected:
            raise ValueError(f"a list in which each value is {expected}") from None

    return parse


def interval(kind: Kind) -> Kind:
    def parse(raw: Any) -> list[Any]:
        low, high = several(kind, 2)(raw)
        if low > high:
            raise ValueError("[low, high], the smaller first")
        return [low, high]

    return parse


def policy(raw: Any) -> str:
    policy = "none" if is_none(raw) else text(raw).strip().lower()
    option = r"m\d+|n\d\d?|p(0(\.\d+)?|1(\.0+)?)|mstd\d+(\.\d+)?|mmax\d+|inc[01]|t(weights|3aw?)"
    if not re.fullmatch(rf"none|rand(-({option}))*|(v0r?|originalr?|3a)(-mstd\d+(\.\d+)?)?", policy):
        raise ValueError("none, v0, original or a RandAugment string such as rand-m9-mstd0.5-inc1")
    return policy


def optimizer(raw: Any) -> str:
    from timm.optim import list_optimizers

    raw = {"fused_adam": "adamw", "fused_lamb": "lamb"}.get(str(raw).lower(), raw)  # Swin's names for apex's.
    # Second-order methods need a second backward pass, which the loop does not make.
    return str(choice(*(name for name in list_optimizers() if name != "adahessian"))(raw))


def _literal(raw: Any) -> Any:
    """An argument for someone else's function, whose type only its spelling can tell."""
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
    return list(value) if isinstance(value, tuple | list) else value if isinstance(value, int | float | str) else raw


def arguments(raw: Any) -> dict[str, Any]:
    if isinstance(raw, str):
        raw = {} if is_none(raw) else parse_yaml(raw, "--opts")
    if not isinstance(raw, dict):
        raise ValueError("a mapping such as {depth: 6}")
    return dict(_literal(raw))


share = number(0, 1)
rate = number(0, 1, below=True)
positive = number(0, above=True)
seed = whole(0, 2**53)
