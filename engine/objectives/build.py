"""This goes once its callers import from `engine/tasks/`."""

from typing import Any

from vitkiln.engine.tasks.build import build_supervised_task


def objective_for(config: Any) -> Any:
    task: Any = build_supervised_task(config)

    def prepare(own: Any, model: Any, _: Any, start: Any) -> None:
        if start.classes:
            task.init_head(model, start.classes, start.some_labels, start.pretrained)
        own.attach_to(model, training=True)

    task.output_name, task.task, task.prepare = task.onnx_output, build_supervised_task, prepare
    return task
