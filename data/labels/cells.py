"""These names have moved. Import them from where they are defined."""

from vitkiln.data.labels.parser import TAG_SEPARATORS, split_cell

__all__ = ["TAG_SEPARATORS", "split_cell"]
