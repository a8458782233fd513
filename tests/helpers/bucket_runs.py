"""What the tests of reading and of writing a bucket share."""

from helpers.configs import tiny_config
from vitkiln.data import build_loader
from vitkiln.main import main
from vitkiln.utils.storage import places

NO_CACHE = {"DATA.REMOTE_CACHE_GB": 0}


def pack(data, to, *flags):
    main(["pack", "--data-path", str(data), "--to", str(to), *flags, "--opts", "DATA.NUM_WORKERS", "0"])
    return to


def batches_of(*loaders):
    return [(batch.samples, batch.targets) for loader in loaders for batch in loader]


def batches(data, *settings):
    return batches_of(*build_loader(tiny_config(data, *settings))[2:4])


def fill(mock, folder):
    """Puts it under the prefix `data`."""
    files = (path for path in folder.rglob("*") if path.is_file())
    mock.objects.update({f"data/{path.relative_to(folder)}": path.read_bytes() for path in files})
    return "s3://tests/data"


def wait_for_copies():
    for mirror in places._session.mirrors():
        mirror.copies.wait()
