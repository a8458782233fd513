"""STAND-INS"""

from vitkiln.models.timm_models import exempt_from_decay as exempt_from_decay
