"""STAND-INS"""

from vitkiln.models.heads import MEAN as MEAN
from vitkiln.models.heads import STD as STD
from vitkiln.models.heads import use_units as use_units
