"""Models: thin builders over timm."""

from .build import build_model
from .errors import ModelError

__all__ = ["ModelError", "build_model"]
