"""Training, evaluation and tasks. The names below are the public interface."""

from vitkiln.engine.loading import load
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.tasks.base import PerImage, Task
from vitkiln.engine.tasks.classification import Classification
from vitkiln.engine.tasks.distillation import Distillation
from vitkiln.engine.tasks.embedding import EmbeddingDistillation
from vitkiln.engine.tasks.image_text import ImageText
from vitkiln.engine.tasks.multi_label import MultiLabel
from vitkiln.engine.tasks.regression import Regression
from vitkiln.engine.trainer import TrainResult, train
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
