"""STAND-INS"""

from vitkiln.models.heads import copy_of_head as copy_of_head
from vitkiln.models.heads import head_inputs as head_inputs
from vitkiln.models.heads import write_head as write_head
