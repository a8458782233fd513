"""This goes once its callers import from `engine/tasks/`."""

from vitkiln.engine.tasks.base import accuracy_interval as accuracy_interval
