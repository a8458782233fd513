"""YAML whose values stay text, for each key's validator to convert. PyYAML would read `1e-3` as text and `007` as 7."""

from typing import Any

import yaml

from vitkiln.utils.errors import ConfigError

MAX_NESTING = 16
MAX_VALUES = 100_000


def parse_yaml(source: str | bytes, origin: str) -> Any:
    """YAML as dicts, lists and untouched text. Unlike PyYAML's loaders, this refuses a repeated key."""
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
