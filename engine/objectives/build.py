"""The objective of each target."""

from yacs.config import CfgNode

from vitkiln.data.labels.build import target_for
from vitkiln.engine.objectives.base import Objective
from vitkiln.engine.objectives.numbers import NumbersObjective
from vitkiln.engine.objectives.one_class import OneClassObjective
from vitkiln.engine.objectives.tags import TagsObjective

_OBJECTIVES = (OneClassObjective(), TagsObjective(), NumbersObjective())


def objective_for(config: CfgNode) -> Objective:
    return next(objective for objective in _OBJECTIVES if objective.target == target_for(config))
