"""The command line: each command, its flags and their parsing. This imports no torch, so that `--help` is quick."""

import argparse
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vitkiln.utils.errors import RunError
from vitkiln.utils.storage.urls import is_url
from vitkiln.utils.version import __version__

_USAGE = "vitkiln [COMMAND] [FLAGS]"


def _switch(help: str) -> dict[str, Any]:
    return {"action": "store_true", "help": help}


# Each flag's spellings, and its arguments for argparse. Those that set a config key are named by that key in config.py.
FLAGS: dict[str, dict[str, Any]] = {
    "--cfg": {
        "metavar": "FILE",
        "help": "a config file, a shipped one by its path under configs/, timm:NAME or transformers:NAME",
    },
    "--opts": {"nargs": "+", "action": "extend", "metavar": "KEY VALUE", "help": "config keys; they win over the file"},
    "--resume": {
        "metavar": "WEIGHTS",
        "help": "a run's folder, a checkpoint or other weights; vitkiln's own need no --cfg",
    },
    "--pretrained": {"metavar": "WEIGHTS", "help": "a run's folder, a weights file, an export or a model's name"},
    "--data-path": {"metavar": "PATH", "help": "the folder that holds train and val"},
    "--zip": _switch("read train.zip and val.zip, even if another layout fits too"),
    "--output": {"metavar": "FOLDER", "help": "the run's folder is <output>/<MODEL.NAME>/<tag>"},
    "--tag": {"help": "tells runs of one model apart"},
    "--batch-size": {"metavar": "N", "help": "images per process in one forward pass"},
    "--accumulation-steps": {"metavar": "N", "help": "forward passes per optimiser step"},
    "--optim": {"metavar": "NAME", "help": "the optimiser's name in timm"},
    "--allow-changes": _switch("resume even if this config changes what is learned"),
    "--ema": _switch("use the checkpoint's EMA weights"),
    "--use-checkpoint": _switch("recompute activations to save memory"),
    "--use-sync-bn": _switch("compute batch-norm statistics over all ranks"),
    "--use-wandb": _switch("also log to Weights & Biases"),
    "--disable_amp --disable-amp": _switch("compute in float32"),
    "--only-cpu": _switch("use no accelerator"),
    "--skip-eval": _switch("do not first measure the teacher's validation accuracy"),
    "--samples": {"metavar": "N", "help": "views per epoch to check (default: all)"},
    "--top-k": {"type": int, "metavar": "K", "help": "classes to show for each image (default: 5; multi-label: all)"},
    "--threshold": {"metavar": "P", "help": "multi-label: the least probability of a predicted label (default: 0.5)"},
    "--uncertain": {"type": int, "metavar": "N", "help": "list only the N photos that are most worth labelling"},
    "--class": {"metavar": "NAME", "help": "the class, tag or column to explain (default: each image's top class)"},
    "--others": {"metavar": "FOLDER", "help": "example photos that are of none of the classes"},
    "--keep": {"type": float, "metavar": "SHARE", "help": "the share of known images to accept (default: 0.95)"},
    "--precision": {
        "type": float,
        "metavar": "SHARE",
        "help": "also decline doubtful answers, until this share of the rest is right",
    },
    "--sizes": {
        "type": int,
        "nargs": "+",
        "metavar": "N",
        "help": "score at each of these image sizes or, for NaFlex, sequence lengths, in one table",
    },
    "--split": {
        "type": str.lower,
        "choices": ("val", "test", "train"),
        "default": "val",
        "help": "the split to score (default: val)",
    },
    "--dry-run": _switch("check everything, time a few steps, and print the expected duration and disk; save nothing"),
    "--format": {"type": str.lower},
    "--to": {"type": Path, "metavar": "PATH"},
    "--overwrite": _switch("also replace files that are edited, or are not this job's own earlier result"),
    "--with-preprocessing": _switch("ONNX: take one image of any size, and give probabilities or values"),
    "--patches": _switch("also write the array patches: each image's last feature map, as [rows, columns, width]"),
    "--int8": _switch(
        "ONNX: quantise, and keep the file only if it agrees with float on 100 or more validation images"
    ),
    "--short-side": {"type": int, "metavar": "PIXELS", "help": "shrink larger images to this short side"},
    "--decoded": _switch("store pixels instead of JPEGs, at a short side of 320 unless --short-side is given"),
    "--quality": {
        "type": int,
        "default": 90,
        "metavar": "1..100",
        "help": "JPEG quality of shrunk images (default: 90)",
    },
}
# Swin's ways of choosing a command.
COMMAND_FLAGS = {"--check-saved-logits": "check-logits", "--throughput": "throughput", "--eval": "evaluate"}
# Accepted by every command and shown by none. Launchers set the first; config.py warns that the others do nothing.
HIDDEN_FLAGS: dict[str, dict[str, Any]] = {
    "--local_rank --local-rank": {},
    "--cache-mode": {},
    "--amp-opt-level": {},
    "--fused_window_process": {"action": "store_true"},
    "--fused_layernorm": {"action": "store_true"},
}
# Ignoring one of these would give another result than the user asked for, so a command that lacks it refuses it.
NEVER_IGNORED = (
    "--dry-run",
    "--ema",
    "--split",
    "--sizes",
    "--int8",
    "--overwrite",
    "--others",
    "--keep",
    "--precision",
    "--uncertain",
)


@dataclass(frozen=True)
class Command:
    """The command `a-b` is the function `run` in scripts/a_b.py."""

    summary: str
    flags: str  # Separated by spaces.
    flag_help: dict[str, str] = field(default_factory=dict)  # For flags whose meaning depends on the command.
    takes_paths: bool = False
    needs_config: bool = True
    has_run_folder: bool = True  # If not, its result may go to stdout, so it logs to stderr.
    runs_a_model_on_device: bool = True  # If not, it stays on the CPU.
    imports: tuple[str, ...] = ()  # The keys whose code it runs. A checkpoint cannot supply those.


_CONFIG = "--cfg --opts --resume"
_DATA = "--data-path --zip"
_FOLDER = "--output --tag"
_COMPUTE = "--batch-size --disable_amp --only-cpu"
_WEIGHTS = "--pretrained --ema"

COMMANDS = {
    "train": Command(
        "Train a model, or resume its run. This is the default command.",
        f"{_CONFIG} {_DATA} {_FOLDER} {_COMPUTE} --pretrained --accumulation-steps --optim --allow-changes "
        "--use-checkpoint --use-sync-bn --use-wandb --skip-eval --dry-run",
        imports=("MODEL.FACTORY", "TRAIN.TASK", "DATA.FACTORY", "DISTILL.TEACHER"),
    ),
    "probe": Command(
        "Fit a linear head to a frozen backbone's features. It is far quicker than training, and often as good.",
        f"{_CONFIG} {_DATA} {_FOLDER} {_COMPUTE} {_WEIGHTS} --use-wandb --overwrite",
        imports=("MODEL.FACTORY", "DATA.FACTORY"),
    ),
    "evaluate": Command(
        "Score a trained model on the validation or the test split. The flag --eval does the same.",
        f"{_CONFIG} {_DATA} {_FOLDER} {_COMPUTE} {_WEIGHTS} --use-wandb --sizes --threshold --split",
        imports=("MODEL.FACTORY", "TRAIN.TASK", "DATA.FACTORY"),
    ),
    "compare": Command(
        "Print a table of runs, with the keys that differ, and say which differences are more than noise.",
        "--to --overwrite",
        {"PATH": "the folders of runs", "--to": "also write this .html file, with the curves overlaid"},
        takes_paths=True,
        needs_config=False,
        has_run_folder=False,
        runs_a_model_on_device=False,
    ),
    "calibrate": Command(
        "Make a run's probabilities honest, and let its model decline images that are of none of its classes.",
        f"{_CONFIG} {_DATA} {_FOLDER} {_COMPUTE} --ema --others --keep --precision",
        has_run_folder=False,
        imports=("MODEL.FACTORY", "DATA.FACTORY"),
    ),
    "predict": Command(
        "Print the most likely classes of image files.",
        f"{_CONFIG} {_FOLDER} {_COMPUTE} {_WEIGHTS} --top-k --threshold --uncertain --format --to --overwrite",
        {"--format": "table, csv or json", "--to": "write to this file; its suffix sets the format"},
        takes_paths=True,
        has_run_folder=False,
        imports=("MODEL.FACTORY",),
    ),
    "explain": Command(
        "Draw heat maps of what in each image raises a class, a tag or a number.",
        f"{_CONFIG} {_FOLDER} --batch-size --only-cpu {_WEIGHTS} --class --to --overwrite",
        {"--to": "the folder for the pictures"},
        takes_paths=True,
        has_run_folder=False,
        imports=("MODEL.FACTORY",),
    ),
    "embed": Command(
        "Write a model's pooled features for image files.",
        f"{_CONFIG} {_FOLDER} {_COMPUTE} {_WEIGHTS} --to --overwrite --patches",
        {"--to": "the .npz file to write, with the arrays embeddings and names"},
        takes_paths=True,
        has_run_folder=False,
        imports=("MODEL.FACTORY",),
    ),
    "export": Command(
        "Write a trained model as safetensors or ONNX.",
        f"{_CONFIG} {_FOLDER} {_DATA} {_WEIGHTS} --format --to --overwrite --with-preprocessing --int8",
        {"--format": "safetensors or onnx", "--to": "a folder, or a file that ends in .onnx"},
        runs_a_model_on_device=False,
        has_run_folder=False,
        imports=("MODEL.FACTORY",),
    ),
    "save-logits": Command(
        "Run a teacher once on every augmented view, and store its top classes or its embeddings.",
        f"{_CONFIG} {_DATA} {_FOLDER} {_COMPUTE} {_WEIGHTS} --skip-eval --dry-run",
        imports=("MODEL.FACTORY", "DATA.FACTORY", "DISTILL.TEACHER"),
    ),
    "check-logits": Command(
        "Run the teacher again, and compare it with a logit store.",
        f"{_CONFIG} {_DATA} {_FOLDER} {_COMPUTE} {_WEIGHTS} --samples",
        imports=("MODEL.FACTORY", "DATA.FACTORY", "DISTILL.TEACHER"),
    ),
    "check-data": Command(
        "Decode every image, and report the classes, sizes and bad files.",
        f"{_CONFIG} {_DATA} {_FOLDER} --only-cpu",
        runs_a_model_on_device=False,
        needs_config=False,
    ),
    "audit": Command(
        "List the labels that are probably wrong and the near-duplicate images, from a backbone's features.",
        f"{_CONFIG} {_DATA} {_COMPUTE} {_WEIGHTS} --to --overwrite",
        {"--to": "the folder for the tables and pictures"},
        has_run_folder=False,
        imports=("MODEL.FACTORY", "DATA.FACTORY"),
    ),
    "preview": Command(
        "Draw real training batches, as the model sees them, into preview.png.",
        f"{_CONFIG} {_DATA} {_FOLDER} --batch-size --accumulation-steps --only-cpu",
        runs_a_model_on_device=False,
        needs_config=False,
        imports=("DATA.FACTORY",),
    ),
    "pack": Command(
        "Write a data set as indexed shards, with smaller or decoded images if asked.",
        f"{_CONFIG} {_DATA} --to --short-side --quality --decoded",
        {"--to": "the folder to write"},
        runs_a_model_on_device=False,
        needs_config=False,
        has_run_folder=False,
    ),
    "throughput": Command(
        "Measure the speed and size of models, without data. The flag --throughput does the same.",
        f"{_CONFIG} {_COMPUTE}",
        {"PATH": "names in timm, transformers:NAME, runs, exports and ONNX files"},
        takes_paths=True,
        needs_config=False,
        has_run_folder=False,
        imports=("MODEL.FACTORY",),
    ),
}


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    """Parse the command line. Every command takes every flag, so that a harmless, misplaced one only warns."""
    parser = argparse.ArgumentParser("vitkiln", usage=f"{_USAGE}; see vitkiln --help", add_help=False)
    parser.add_argument("command", nargs="?", choices=COMMANDS)
    parser.add_argument("paths", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="version", version=f"vitkiln {__version__}")
    for flag in COMMAND_FLAGS:
        parser.add_argument(flag, action="store_true")
    for spellings, options in (FLAGS | HIDDEN_FLAGS).items():
        parser.add_argument(*spellings.split(), **options)
    args = parser.parse_intermixed_args(argv)
    args.words = ["vitkiln", *(sys.argv[1:] if argv is None else argv)]  # For a report.

    if args.command in (None, "train"):
        by_flag = [name for flag, name in COMMAND_FLAGS.items() if getattr(args, _attribute(flag))]
        args.command = by_flag[0] if by_flag else args.command
    if args.help:
        print(_command_help(args.command) if args.command else _general_help())
        parser.exit()
    args.command = args.command or "train"
    for flag, name in COMMAND_FLAGS.items():
        if name == args.command:
            setattr(args, _attribute(flag), True)

    command = COMMANDS[args.command]
    if args.paths and not command.takes_paths:
        parser.error(f"unrecognized arguments: {' '.join(args.paths)}")
    if command.needs_config and not (args.cfg or args.resume or "MODEL.TRANSFORMERS.NAME" in (args.opts or ())):
        parser.error("give --cfg, for example vit_naflex.yaml, or --resume with a vitkiln checkpoint")
    local_only = {
        "--cfg": [args.cfg],
        "--to": [] if args.command == "pack" else [args.to],
        "PATH": args.paths,
        "--others": [args.others],
    }
    for name, values in local_only.items():
        if any(map(is_url, values)):  # The message leaves the URL out, since it may hold credentials.
            parser.error(f"{name} takes no URL for {args.command}. Give a local path.")
    return args


def useless_flags(args: Namespace, command_name: str) -> list[str]:
    """Return the given flags that do nothing for the command. Refuse those that are `NEVER_IGNORED`."""
    defaults = {spellings.split()[0]: options.get("default") for spellings, options in FLAGS.items()}
    defaults |= {flag: None for flag, name in COMMAND_FLAGS.items() if name != command_name}
    given = [
        flag
        for flag, default in defaults.items()
        if (value := getattr(args, _attribute(flag))) is not False and value != default
    ]
    useless = [flag for flag in given if flag not in COMMANDS[command_name].flags.split()]
    if refused := [flag for flag in useless if flag in NEVER_IGNORED]:
        raise RunError(
            f"{command_name} has no {refused[0]}. Nothing was done. `{command_name} --help` lists its flags."
        )
    return useless


def _attribute(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _general_help() -> str:
    commands = "".join(f"\n  {name:<14}{command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: {_USAGE}\n\nTrain, distil, evaluate and export vision models.\n\ncommands:{commands}\n\n"
        "`vitkiln COMMAND --help` lists a command's flags, and `vitkiln --version` gives the version.\n"
        "For example: vitkiln --cfg vit_naflex.yaml\n"
        "For several ranks, use `torchrun --nproc_per_node N -m vitkiln`. In a checkout, `main.py` does the same."
    )


def _command_help(name: str) -> str:
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(f"vitkiln {name}", description=command.summary)
    if command.takes_paths:
        parser.add_argument(
            "paths", nargs="+", metavar="PATH", help=command.flag_help.get("PATH", "image files, and folders of them")
        )
    for spellings, options in FLAGS.items():
        flag = spellings.split()[0]
        if flag in command.flags.split():
            action = parser.add_argument(*spellings.split(), **options)
            action.help = command.flag_help.get(flag, action.help)
    return parser.format_help().rstrip()
