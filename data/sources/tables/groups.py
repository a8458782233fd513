"""These names have moved. Import them from where they are defined."""

from vitkiln.data.sources.labels import MAY_BE_GROUPS, NO_GROUP, group_key
from vitkiln.data.sources.tables.columns import group_columns, is_group_title, plainly_holds_groups

__all__ = ["MAY_BE_GROUPS", "NO_GROUP", "group_columns", "group_key", "is_group_title", "plainly_holds_groups"]
