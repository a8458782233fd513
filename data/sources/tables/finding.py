"""These names have moved. Import them from where they are defined."""

from vitkiln.data.sources.tables.reader import only_one_with_labels
from vitkiln.data.sources.tables.table import other_tables, table_at, tables_beside_images, tables_for, tables_near

__all__ = ["only_one_with_labels", "other_tables", "table_at", "tables_beside_images", "tables_for", "tables_near"]
