"""`pack`: turns a data set into indexed shards, of encoded images or of pixels."""

import itertools
from dataclasses import replace
from pathlib import Path

from yacs.config import CfgNode

from vitkiln.data.build import build_loader_options
from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.inspection import DECODING_KEYS, SAMPLE, configure_from_images, packed_decoding
from vitkiln.data.labels.no_labels import Unlabelled
from vitkiln.data.pack.shards import (
    DEFAULT_DECODED_SIDE,
    Conversion,
    ShardWriter,
    check_room,
    describe,
    write_description,
    write_shards,
)
from vitkiln.data.pack.splits import Packable, ParquetSplit, find_parquet
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.packed import BEGUN, DESCRIPTION, read_description
from vitkiln.data.splits.factory import open_data_path, open_test_split
from vitkiln.data.splits.finding import data_root
from vitkiln.data.splits.separation import Earlier
from vitkiln.scripts.job import Job
from vitkiln.utils.config.rules import Values
from vitkiln.utils.distributed import world_size
from vitkiln.utils.errors import RunError, differences
from vitkiln.utils.log import log
from vitkiln.utils.run_files import lock_folder
from vitkiln.utils.storage.places import local_path, put, remove, storage_of, writing
from vitkiln.utils.storage.urls import without_secrets


def run(job: Job) -> None:
    config, args = job.config, job.args
    if (
        args.to is None
        or not 0 < args.quality <= 100
        or (args.short_side is not None and args.short_side < 1)
        or world_size() > 1
    ):
        raise RunError(
            "Usage, in one process: pack --data-path DATA --to FOLDER [--short-side PIXELS] [--quality 1..100] "
            "[--decoded]"
        )
    short_side = args.short_side or (DEFAULT_DECODED_SIDE if args.decoded else None)
    convert = Conversion(short_side, Decoding.from_config(config), args.decoded, args.quality)
    with writing(args.to, "--to", on_all_ranks=False):
        splits, convert = _open_splits(config, convert, job.earlier(), _begun_in(local_path(args.to)))
        _pack(splits, local_path(args.to), convert, config)
    log.info(f"Done. Train with --data-path {without_secrets(str(args.to))}")


def _pack(splits: dict[str, Packable], folder: Path, convert: Conversion, config: CfgNode) -> None:
    writers = [
        ShardWriter(
            split, folder / name, convert, "skip" if name == "train" and config.DATA.MAX_BAD_IMAGES else "error"
        )
        for name, split in splits.items()
    ]
    with lock_folder(folder, "--to"):
        for writer in writers:
            _check_folder(writer)
        if not storage_of(folder).makes_requests:  # A shard for a bucket leaves the disk when it is up.
            check_room(writers, "Free some, or pass a smaller --short-side.")
        for writer in writers:
            write_description(writer, BEGUN)
            write_description(writer)
            put(writer.folder / BEGUN)
        for writer in writers:
            write_shards(writer, build_loader_options(config), config.DATA.MAX_BAD_IMAGES)
        put(*(writer.folder / DESCRIPTION for writer in writers))
        for writer in writers:
            remove(writer.folder / BEGUN)


def _open_splits(
    config: CfgNode, convert: Conversion, earlier: Earlier, begun: Values
) -> tuple[dict[str, Packable], Conversion]:
    """The conversion gets the decoding that the images need, or that the pack was `begun` with."""
    if files := find_parquet(data_root(config)):
        log.info(f"Reading {' and '.join(paths[0].name for paths in files.values())}, and the other files of each")
        splits = {name: ParquetSplit(paths) for name, paths in files.items()}
        if "test" in splits and not splits["test"].has_labels():
            log.warning("The test split is left out: it has no labels.")
            del splits["test"]
        first = next(iter(splits.values()))
        files_of = [(item.encoded, None) for item in itertools.islice(first.items(0), SAMPLE)]
        sample = CustomImages(files_of, [], convert.decoding, Unlabelled())
        configure_from_images(config, None, sample, DECODING_KEYS, begun)
        return dict(splits), replace(convert, decoding=sample.decoding)
    train, val = open_data_path(config, trains=None, earlier=earlier)
    config = configure_from_images(config, train, val, DECODING_KEYS, begun)
    convert = replace(convert, decoding=val.decoding)
    datasets = {"train": train, "val": val, "test": open_test_split(config, train, val)}
    for source in (dataset.source for dataset in datasets.values() if dataset):
        was_shrunk_with = source.packed if source.packed and source.packed["short_side"] else {}
        if changed := differences(was_shrunk_with, convert.decoding.describe(), "in the packed data").values():
            raise RunError(f"{source.origin} was decoded otherwise ({'; '.join(changed)}). Pack the originals.")
    packable: dict[str, Packable] = {name: convert.split_of(dataset) for name, dataset in datasets.items() if dataset}
    if val.source.holdout:
        packable["train"].description["holdout_seed"] = val.source.holdout.seed
    return packable, convert


def _begun_in(folder: Path) -> Values:
    begun = [path for name in (DESCRIPTION, BEGUN) for path in sorted(folder.glob(f"*/{name}"))]
    return packed_decoding(read_description(begun[0].parent, begun[0].name)) if begun else {}


def _check_folder(writer: ShardWriter) -> None:
    """It must be empty, or hold an earlier attempt at the same."""
    folder = writer.folder
    if name := next((name for name in (DESCRIPTION, BEGUN) if (folder / name).exists()), None):
        begun = dict.fromkeys(writer.convert.decoding.describe()) | read_description(folder, name)
        if changed := differences(begun, describe(writer), "in the folder", "now").values():
            raise RunError(f"{folder} was begun differently ({'; '.join(changed)}). Pack into another folder.")
    elif folder.exists() and any(folder.glob("[!.]*")):
        raise RunError(f"{folder} holds other files. Pack into another folder.")
