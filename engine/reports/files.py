"""This goes once its callers import from `engine/tasks/`."""

from vitkiln.engine.tasks.reports import list_held_out as list_held_out
from vitkiln.engine.tasks.reports import write_csv as write_csv
from vitkiln.engine.tasks.reports import write_picture as write_picture
