"""These names have moved. Import them from where they are defined."""

from vitkiln.data.labels.parser import FlagMeaning
from vitkiln.data.sources.labels import parse_score

__all__ = ["FlagMeaning", "parse_score"]
