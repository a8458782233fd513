"""STAND-INS"""

from vitkiln.models.heads import head_layers as head_layers
from vitkiln.models.heads import head_tensors as head_tensors
