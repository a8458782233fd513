"""Teachers for the tests, and a folder that holds one with its data and its store."""

import io
import json
import shutil
from contextlib import redirect_stderr, redirect_stdout

import torch

from helpers.configs import TINY, tiny_config
from helpers.images import write_folders
from helpers.runs import run_args
from vitkiln.config import load_config
from vitkiln.data import build_loader
from vitkiln.engine.checkpoint.files import write_checkpoint
from vitkiln.main import main
from vitkiln.models import build_model
from vitkiln.utils.config.schema import nest

CLASSES = ["ant", "bee", "cat"]
TEACHERS_INPUT = {"DATA.IMG_SIZE": 64, "DATA.MEAN_AND_STD_TYPE": "clip"}
TEACHER = TEACHERS_INPUT | {"MODEL.NAME": "teacher"}


def write_teacher(folder, classes, seed=0):
    """Write an untrained model whose head is scaled up, so that its output depends strongly on the view."""
    keys = {"BASE": TINY, **TEACHER, "MODEL.NUM_CLASSES": len(classes), "MODEL.RESUME": str(folder / "teacher.pth")}
    (folder / "teacher.yaml").write_text(json.dumps(nest(keys)))
    torch.manual_seed(seed)
    model = build_model(load_config(folder / "teacher.yaml"))
    model.head.weight.data *= 40
    write_checkpoint(
        folder / "teacher.pth", {"model": model.state_dict(), "classes": list(classes), "epoch": 0, "step": 0}
    )
    return model.eval()


class Project:
    """A folder with `data/`, a teacher and its `store/`. `model` is the teacher."""

    def __init__(self, folder, model):
        self.folder, self.data, self.store, self.model = folder, folder / "data", folder / "store", model
        self.settings = {"DISTILL.TEACHER": folder / "teacher.yaml", "DISTILL.TEACHER_LOGITS_PATH": self.store}

    @classmethod
    def create(cls, folder, **images):
        """Write the data and the teacher, but no store."""
        write_folders(folder / "data", **images)
        return cls(folder, write_teacher(folder, CLASSES))

    def copy_to(self, folder):
        shutil.copytree(self.folder, folder)
        return type(self)(folder, self.model)

    def args(self, *settings, output="out"):
        return run_args(self.data, self.folder / output, self.settings, *settings)

    def run(self, command, *settings, output="out"):
        """Return what the command printed."""
        with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
            main([*command.split(), *self.args(*settings, output=output)])
        return printed.getvalue()

    def save(self, *settings):
        return self.run("save-logits --skip-eval", *settings)

    def config(self, *settings):
        return tiny_config(self.data, self.settings, *settings)

    def loader(self, *settings, **arguments):
        return build_loader(self.config(*settings), **arguments)[2]
