"""Parsing the command line by the tables in commands.py, and each command's `--help`."""

import argparse
from argparse import Namespace
from collections.abc import Sequence

from vitkiln.utils.storage.urls import is_url

from .commands import COMMAND_FLAGS, COMMANDS, FLAGS, HIDDEN_FLAGS

_USAGE = "vitkiln [COMMAND] [FLAGS]"


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    """Every command parses every flag, so that one which is out of place gets a warning and not an error."""
    parser = argparse.ArgumentParser("vitkiln", usage=f"{_USAGE}; see vitkiln --help", add_help=False)
    parser.add_argument("command", nargs="?", choices=COMMANDS)
    parser.add_argument("paths", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    for flag in COMMAND_FLAGS:
        parser.add_argument(flag, action="store_true")
    for spellings, options in (FLAGS | HIDDEN_FLAGS).items():
        parser.add_argument(*spellings.split(), **options)
    args = parser.parse_intermixed_args(argv)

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
    local_only = {"--cfg": [args.cfg], "--to": [] if args.command == "pack" else [args.to], "PATH": args.paths}
    for name, values in local_only.items():
        if any(map(is_url, values)):  # The message leaves the URL out, since it may hold credentials.
            parser.error(f"{name} takes no URL for {args.command}. Give a local path.")
    return args


def useless_flags(args: Namespace, command_name: str) -> list[str]:
    """The flags that were given and do nothing for the command."""
    defaults = {spellings.split()[0]: options.get("default") for spellings, options in FLAGS.items()}
    defaults |= {flag: None for flag, name in COMMAND_FLAGS.items() if name != command_name}
    given = [
        flag
        for flag, default in defaults.items()
        if (value := getattr(args, _attribute(flag))) is not False and value != default
    ]
    return [flag for flag in given if flag not in COMMANDS[command_name].flags.split()]


def _attribute(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _general_help() -> str:
    commands = "".join(f"\n  {name:<14}{command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: {_USAGE}\n\nTrain, distil, evaluate and export vision models.\n\ncommands:{commands}\n\n"
        "`vitkiln COMMAND --help` lists a command's flags. For example: vitkiln --cfg vit_naflex.yaml\n"
        "For several ranks, use `torchrun --nproc_per_node N -m vitkiln`. In a checkout, `main.py` does the same."
    )


def _command_help(name: str) -> str:
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(f"vitkiln {name}", description=command.summary)
    if command.takes_paths:
        parser.add_argument("paths", nargs="+", metavar="PATH", help="image files, and folders of them")
    for spellings, options in FLAGS.items():
        flag = spellings.split()[0]
        if flag in command.flags.split():
            action = parser.add_argument(*spellings.split(), **options)
            action.help = command.flag_help.get(flag, action.help)
    return parser.format_help().rstrip()
