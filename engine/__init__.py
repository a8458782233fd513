"""Training, evaluation and tasks. The names below are the public interface."""

from vitkiln.engine.predictor import Predictor, load
from vitkiln.engine.tasks.base import PerImage, Task
from vitkiln.engine.tasks.classification import Classification, Distillation
from vitkiln.engine.tasks.features import EmbeddingDistillation
from vitkiln.engine.tasks.image_text import ImageText
from vitkiln.engine.tasks.multi_label import MultiLabel
from vitkiln.engine.tasks.regression import Regression
from vitkiln.engine.training.trainer import TrainResult, train
from vitkiln.utils.errors import RunError

__all__ = [
    "Classification",
    "Distillation",
    "EmbeddingDistillation",
    "ImageText",
    "MultiLabel",
    "PerImage",
    "Predictor",
    "Regression",
    "RunError",
    "Task",
    "TrainResult",
    "load",
    "train",
]
