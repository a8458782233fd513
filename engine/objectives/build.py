"""The objective of each target."""

from yacs.config import CfgNode

from vitkiln.data.targets.build import target_for

from .base import Objective
from .numbers import NumbersObjective
from .one_class import OneClassObjective
from .tags import TagsObjective

_OBJECTIVES = (OneClassObjective(), TagsObjective(), NumbersObjective())


def objective_for(config: CfgNode) -> Objective:
    return next(objective for objective in _OBJECTIVES if objective.target == target_for(config))
