"""These names have moved. Import them from where they are defined."""

from vitkiln.data.labels.base import Unlabelled

__all__ = ["Unlabelled"]
