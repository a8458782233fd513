"""The config of each teacher that a student's config names."""

from argparse import Namespace
from pathlib import Path

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, load_config, output_root, with_values
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.config.validators import MODEL_BY_NAME, as_list
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.storage.urls import is_url, without_secrets

from ..weights_config import WEIGHTS_SUFFIXES, config_of_weights


def teacher_configs(config: CfgNode) -> list[CfgNode]:
    """Those of `DISTILL.TEACHER` or, as in TinyViT when there is none, a copy of the student's."""
    teachers = [_load(name, config) for name in as_list(config.DISTILL.TEACHER)] or [config]
    if config.DISTILL.TEACHER_WEIGHTS:
        teachers[0] = with_values(teachers[0], {"MODEL.RESUME": config.DISTILL.TEACHER_WEIGHTS})
    return teachers


def _load(name: str, config: CfgNode) -> CfgNode:
    student = config_values(config)
    inherited = [word for key in SCHEMA.having(Fact.TEACHER_INHERITS) for word in (key, student[key])]
    if not MODEL_BY_NAME.fullmatch(name) and (
        is_url(name) or Path(name).is_dir() or Path(name).suffix.lower() in WEIGHTS_SUFFIXES
    ):
        teacher, withheld = config_of_weights(Namespace(cfg=None, resume=name, opts=inherited), WeightsReader())
        if "MODEL.FACTORY" in withheld:
            raise RunError(
                f"DISTILL.TEACHER: {name} was built by code that is not vitkiln's, and a checkpoint never chooses code "
                "to import. Name its run's config.yaml instead, and the checkpoint in DISTILL.TEACHER_WEIGHTS."
            )
        return with_values(teacher, {"TRAIN.AUTO_RESUME": False})
    teacher = load_config(name, inherited)
    if _output_root(teacher) == SCHEMA.keys["OUTPUT"].default:
        # Its config names no output folder, so look for its run under the student's `--output`.
        teacher = with_values(
            teacher, {"OUTPUT": without_secrets(str(Path(_output_root(config), teacher.MODEL.NAME, teacher.TAG)))}
        )
    # The checkpoints in the student's folder are not the teacher's, and a name always means the published weights.
    if Path(teacher.OUTPUT).resolve() == Path(config.OUTPUT).resolve() or MODEL_BY_NAME.fullmatch(name):
        teacher = with_values(teacher, {"TRAIN.AUTO_RESUME": False})
    return teacher


def _output_root(config: CfgNode) -> str:
    return output_root(config.OUTPUT, config.MODEL.NAME, config.TAG)


def warn_of_students_flags(config: CfgNode, args: Namespace) -> None:
    """For the commands that run only the teacher."""
    advice = {
        "resume": "DISTILL.TEACHER_WEIGHTS",
        "pretrained": "DISTILL.TEACHER_WEIGHTS",
        "ema": "TEST.USE_EMA in its config",
    }
    for flag, instead in advice.items():
        if config.DISTILL.TEACHER and getattr(args, flag):
            log.warning(f"--{flag} is the student's, and does nothing for the teacher. For that, set {instead}.")
