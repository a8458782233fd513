"""LightlyTrain's distillation of a timm teacher into a timm student, with its defaults apart from the learning rate.

It is under the AGPL, so it runs in an environment of its own, and nothing else of ours imports it.
"""

import argparse
import importlib
import os

import timm
import torch

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("images", "teacher", "student"):
        parser.add_argument(name)
    parser.add_argument("rate", type=float)
    for name in ("size", "epochs", "seed"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    os.environ |= {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
    torch.manual_seed(args.seed)
    student = timm.create_model(args.student)
    importlib.import_module("lightly_train").pretrain(
        out="output",
        data=args.images,
        model=student,
        method_args={"teacher": timm.create_model(args.teacher, pretrained=True, img_size=args.size)},
        optim_args={"lr": args.rate},
        transform_args={"image_size": (args.size, args.size)},
        epochs=args.epochs,
        batch_size=32,
        num_workers=0,
        seed=args.seed,
        accelerator="cpu",
        precision="32-true",
        loggers={"tensorboard": None},
    )
    torch.save({"model": student.state_dict()}, "student.pth")
