"""Train, distil, evaluate and export vision models: `torchrun main.py --cfg configs/vit_naflex.yaml`."""

import importlib
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_from_file, with_values
from vitkiln.scripts.commands import COMMANDS, parse_args, useless_flags
from vitkiln.utils.config.files import read_flags
from vitkiln.utils.config.schema import Layer
from vitkiln.utils.errors import VitkilnError, code_not_given
from vitkiln.utils.launcher import note_launcher
from vitkiln.utils.log import fail, log, log_to_console, log_to_file
from vitkiln.utils.storage.urls import is_url, without_secrets

# Whatever needs torch is imported inside the functions. `--help` and a mistake in the config should not wait for it,
# and spawned loader workers import this file again.


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A failure that is not a bug of ours ends in a message, without a traceback."""
    note_launcher()
    args = parse_args(argv)
    try:
        run(args)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except VitkilnError as error:
        fail(error)
    except Exception as error:
        from vitkiln.utils.failures import describe_failure

        if message := describe_failure(error):
            fail(message)
        raise


def run(args: Namespace) -> None:
    """Load the config, join the other ranks, and call `run` in the command's file under scripts/."""
    has_run_folder, trains = COMMANDS[args.command].has_run_folder, args.command == "train"
    log_to_console(sys.stdout if has_run_folder else sys.stderr, int(os.environ.get("RANK", 0)))
    args.resume = args.resume and without_secrets(args.resume)
    overrides = read_flags(args, SCHEMA)
    if args.command == "throughput":  # It needs no data, so a recipe's demo must not stand in for the recipe.
        overrides += SCHEMA.parse("DEMO", "", "throughput", Layer.FLAG)
    config = config_from_file(args.cfg, overrides) if args.cfg or not args.resume else None

    from vitkiln.engine.checkpoint.stored_config import config_from_weights
    from vitkiln.engine.training.faults import check_same_config
    from vitkiln.models.weights.names import as_timm_if_wrapped, run_folder
    from vitkiln.models.weights.read import WeightsReader
    from vitkiln.scripts.job import Job
    from vitkiln.utils.distributed import process_group
    from vitkiln.utils.storage.places import begin_session, local_path, session, writing

    reader, withheld = WeightsReader(), dict[str, str]()
    begin_session(None)
    if config is None:
        config, withheld = config_from_weights(args.resume, overrides, reader, trains)
    if trains and not is_url(config.OUTPUT) and run_folder(config).resolve() != Path(config.OUTPUT).resolve():
        # A run's saved config continues the run beside it, even if that has been moved or copied.
        config = with_values(config, {"OUTPUT": str(run_folder(config))})

    name = choose_command(args.command, config)
    for flag in useless_flags(args, name):
        log.warning(f"{flag} does nothing for {name}. `{name} --help` lists its flags.")
    if warning := check_withheld_code(name, config, withheld, args.resume):
        log.warning(warning)
    if COMMANDS[name].runs_a_model_on_device:
        config = as_timm_if_wrapped(config)
    else:
        config = with_values(config, {"ONLY_CPU": True})

    writes = has_run_folder and not args.dry_run
    with (
        process_group(config.ONLY_CPU, config.DIST_TIMEOUT_MINUTES) as device,
        session(config.DATA.REMOTE_CACHE_GB, with_archives=name == "pack"),
        writing(config.OUTPUT if writes else "", "--tag or --output"),
    ):
        if writes:
            log_to_file(local_path(config.OUTPUT))
        check_same_config(config)
        script = importlib.import_module(f"vitkiln.scripts.{name.replace('-', '_')}")
        script.run(Job(config, device, args, reader))


def choose_command(name: str, config: CfgNode) -> str:
    """Return the command to run. As in Swin and TinyViT, config keys can turn `train` into another."""
    if name not in ("train", "evaluate"):
        return name
    if config.THROUGHPUT_MODE:
        return "throughput"
    if config.EVAL_MODE:
        return "evaluate"
    return "save-logits" if config.DISTILL.SAVE_TEACHER_LOGITS else "train"


def check_withheld_code(name: str, config: CfgNode, withheld: dict[str, str], checkpoint: str) -> str | None:
    """Refuse to run without code that the checkpoint names. If something else can stand in, return a warning."""
    missing = {key: value for key, value in withheld.items() if key in COMMANDS[name].imports}
    if name == "evaluate" and config.DATA.UNLABELLED and "DISTILL.TEACHER" in withheld:
        missing["DISTILL.TEACHER"] = withheld["DISTILL.TEACHER"]
    if name in ("train", "evaluate") and config.DISTILL.TEACHER_LOGITS_PATH:
        missing.pop("DISTILL.TEACHER", None)  # The store makes the teacher unnecessary.
    stand_ins = {}
    if config.DATA.DATA_PATH:
        stand_ins["DATA.FACTORY"] = f"the data in {config.DATA.DATA_PATH}"
    if name == "evaluate":
        stand_ins["TRAIN.TASK"] = "the metrics of plain classification"
    if missing.keys() - stand_ins.keys():
        raise code_not_given(checkpoint, missing)
    if missing:
        return f"Using {' and '.join(stand_ins[key] for key in missing)}. {code_not_given(checkpoint, missing)}"
    return None


if __name__ == "__main__":
    main()
