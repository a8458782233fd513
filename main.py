"""Train and evaluate vision models: `torchrun main.py --cfg configs/vit_naflex.yaml`."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

from yacs.config import CfgNode

from config import ConfigError, get_config, output_folder

# Each command's module and function, which takes the config and the device.
COMMANDS = {
    "train": "engine.train:train",
    "save-logits": "scripts.save_logits:save_logits",
    "check-logits": "scripts.check_logits:check_logits",
    "check-data": "scripts.check_data:check_data",
    "preview": "scripts.preview:preview",
}
_NEED_NO_CONFIG = ("check-data", "preview")


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("vitkiln", description=__doc__)
    add = parser.add_argument
    add("command", nargs="?", default="train", choices=COMMANDS)
    add("--cfg", metavar="FILE", help="a config file, or a shipped one by its path under configs/")
    add("--opts", nargs="+", action="extend", metavar="KEY VALUE", help="config keys; they win over the file")
    add("--data-path", help="the folder that holds train and val")
    add("--batch-size", help="images a process in one forward pass")
    add("--accumulation-steps", help="forward passes a step")
    add("--resume", metavar="FILE", help="a checkpoint to go on from, or to evaluate")
    add("--output", help="a run writes to <output>/<MODEL.NAME>/<tag>")
    add("--tag", help="tells runs of one model apart")
    add("--optim", help="the optimiser's name in timm")
    add("--eval", action="store_true", help="only evaluate")
    add("--throughput", action="store_true", help="only measure the model's inference speed")
    add("--use-checkpoint", action="store_true", help="recompute activations to save memory")
    add("--disable_amp", "--disable-amp", action="store_true", help="compute in float32")
    add("--only-cpu", action="store_true", help="use no accelerator")
    add("--zip", action="store_true", help="read train.zip and val.zip, also where another layout fits")
    add("--skip-eval", action="store_true", help="do not first measure the teacher's validation accuracy")
    add("--check-saved-logits", action="store_true", help="the same as the command check-logits")
    add("--samples", help="check-logits: views an epoch to check (default: all)")
    add("--local_rank", "--local-rank", help="does nothing: the rank comes from torchrun's environment")
    args = parser.parse_args(argv)
    if not args.cfg and args.command not in _NEED_NO_CONFIG:
        parser.error("--cfg is required, for example --cfg vit_naflex.yaml")
    return args


def choose_command(args: argparse.Namespace, config: CfgNode) -> str:
    if args.command != "train":
        return COMMANDS[args.command]
    if args.check_saved_logits:
        return COMMANDS["check-logits"]
    if config.THROUGHPUT_MODE:
        return "engine.inference:run_throughput"
    if config.EVAL_MODE:
        return "engine.inference:run_evaluation"
    return COMMANDS["save-logits" if config.DISTILL.SAVE_TEACHER_LOGITS else "train"]


def run(args: argparse.Namespace) -> None:
    from utils.distributed import process_group
    from utils.log import log_to_console, log_to_file

    log_to_console()
    config = get_config(args)
    command = pkgutil.resolve_name(choose_command(args, config))
    with process_group(config.ONLY_CPU) as device:
        log_to_file(output_folder(config))
        command(config, device)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    # Imported late: --help need not wait for torch, and spawned workers import this file again.
    from data import DataError
    from models import ModelError
    from utils.errors import RunError

    try:
        run(args)
    except (ConfigError, DataError, ModelError, RunError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
