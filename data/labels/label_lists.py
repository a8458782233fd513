"""These names have moved. Import them from where they are defined."""

from vitkiln.data.labels.tags import choose_separators, given_separator

__all__ = ["choose_separators", "given_separator"]
