"""STAND-INS"""

from vitkiln.models.timm_models import accept_dropped_tokens as accept_dropped_tokens
from vitkiln.models.timm_models import prewarm_patch_sizes as prewarm_patch_sizes
