"""STAND-INS"""

from vitkiln.models.timm_models import is_timms as is_timms
