"""Teachers for the tests."""

import torch

from helpers.configs import tiny_config
from vitkiln.engine.checkpoint.files import write_checkpoint
from vitkiln.models import build_model

TEACHER = {"DATA.IMG_SIZE": 64, "DATA.MEAN_AND_STD_TYPE": "clip", "MODEL.NAME": "teacher"}


def write_teacher(folder, classes, seed=0):
    """An untrained model whose head is scaled up, so that its output depends strongly on the view."""
    torch.manual_seed(seed)
    config = tiny_config("unused", TEACHER, {"MODEL.NUM_CLASSES": len(classes), "MODEL.RESUME": folder / "teacher.pth"})
    model = build_model(config)
    model.head.weight.data *= 40
    write_checkpoint(
        folder / "teacher.pth", {"model": model.state_dict(), "classes": list(classes), "epoch": 0, "step": 0}
    )
    (folder / "teacher.yaml").write_text(config.dump())
    return model.eval()
