"""`pack`: turns a data set into indexed shards, of encoded images or of pixels."""

import itertools
from dataclasses import replace
from pathlib import Path

from vitkiln.data.build import build_loader_options
from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.inspection import DECODING_KEYS, SAMPLE, configure_from_images, packed_decoding
from vitkiln.data.labels.base import Unlabelled
from vitkiln.data.loading.workers import LoaderOptions
from vitkiln.data.pack.shards import DEFAULT_DECODED_SIDE, Conversion, SplitWriter
from vitkiln.data.pack.splits import Packable, ParquetSplit, find_parquet
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.packed import BEGUN, DESCRIPTION, read_description
from vitkiln.data.splits.opening import Purpose, open_data_path, open_test_split
from vitkiln.data.splits.spec import DataSpec
from vitkiln.scripts.job import Job
from vitkiln.utils.config.schema import Values
from vitkiln.utils.distributed import world_size
from vitkiln.utils.errors import DataError, RunError, differences
from vitkiln.utils.files import free_bytes
from vitkiln.utils.log import log
from vitkiln.utils.run_files import lock_folder
from vitkiln.utils.storage.places import local_path, put, remove, storage_of, writing
from vitkiln.utils.storage.urls import without_secrets


def run(job: Job) -> None:
    config, args = job.config, job.args
    are_numbers_valid = 0 < args.quality <= 100 and (args.short_side is None or args.short_side > 0)
    if args.to is None or not are_numbers_valid or world_size() > 1:
        raise RunError(
            "Usage, in one process: pack --data-path DATA --to FOLDER [--short-side PIXELS] [--quality 1..100] "
            "[--decoded]"
        )
    short_side = args.short_side or (DEFAULT_DECODED_SIDE if args.decoded else None)
    convert = Conversion(short_side, Decoding.from_config(config), args.decoded, args.quality)
    with writing(args.to, "--to", on_all_ranks=False):
        folder = local_path(args.to)
        splits, convert = _open_splits(job, convert, _begun_in(folder))
        writers = [
            SplitWriter(split, folder / name, convert, config.DATA.MAX_BAD_IMAGES if name == "train" else 0)
            for name, split in splits.items()
        ]
        with lock_folder(folder, "--to"):
            _pack(writers, folder, build_loader_options(config))
    log.info(f"Done. Train with --data-path {without_secrets(str(args.to))}")


def _pack(writers: list[SplitWriter], folder: Path, options: LoaderOptions) -> None:
    for writer in writers:
        writer.check_folder()
    if not storage_of(folder).makes_requests:  # A shard for a bucket leaves the disk when it is up.
        _check_room(writers, folder)
    for writer in writers:
        writer.begin()
    for writer in writers:
        writer.write_shards(options)
    put(*(writer.folder / DESCRIPTION for writer in writers))
    for writer in writers:
        remove(writer.folder / BEGUN)


def _check_room(writers: list[SplitWriter], folder: Path) -> None:
    """Estimate the size of the shards that are not there yet, and refuse if so much is not free."""
    missing = [(writer, count) for writer in writers if (count := writer.missing_shards())]
    needed, free = sum(count * writer.bytes_a_shard() for writer, count in missing), free_bytes(folder)
    if shards := sum(count for _, count in missing):
        log.info(f"{shards} shards left, about {needed / 1e6:,.1f} MB; {free / 1e6:,.0f} MB free")
    if needed > free:
        raise DataError(
            f"{folder} has too little room for about {needed / 1e6:,.0f} MB. Free some, or pass a smaller --short-side."
        )


def _open_splits(job: Job, convert: Conversion, begun: Values) -> tuple[dict[str, Packable], Conversion]:
    """Return the splits, and `convert` with the decoding that the images need or that the pack was `begun` with."""
    config, spec = job.config, DataSpec.from_config(job.config, job.previous_run())
    if files := find_parquet(spec.root):
        if spec.corrections:
            raise DataError("DATA.CORRECTIONS cannot name the rows of parquet files. Pack them, and correct the pack.")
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
    train, val = open_data_path(spec, Purpose.INSPECT)
    config = configure_from_images(config, train, val, DECODING_KEYS, begun)
    convert = replace(convert, decoding=val.decoding)
    datasets = {"train": train, "val": val, "test": open_test_split(DataSpec.from_config(config), train, val)}
    for source in (dataset.source for dataset in datasets.values() if dataset):
        shrunk_with = source.packed if source.packed and source.packed["short_side"] else {}
        if changed := differences(shrunk_with, convert.decoding.describe(), "in the packed data").values():
            raise RunError(f"{source.origin} was decoded otherwise ({'; '.join(changed)}). Pack the originals.")
    packable: dict[str, Packable] = {name: convert.split_of(dataset) for name, dataset in datasets.items() if dataset}
    if val.source.holdout:
        packable["train"].description["holdout_seed"] = val.source.holdout.seed
    return packable, convert


def _begun_in(folder: Path) -> Values:
    """Return the keys of the decoding with which an earlier attempt began this pack, if there was one."""
    begun = [path for name in (DESCRIPTION, BEGUN) for path in sorted(folder.glob(f"*/{name}"))]
    return packed_decoding(read_description(begun[0].parent, begun[0].name)) if begun else {}
