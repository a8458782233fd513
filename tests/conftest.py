import gc
import logging
import os
from pathlib import Path

import pytest
import torch

from helpers.bucket import environment_for
from helpers.images import write_folders
from helpers.teachers import Project
from vitkiln.utils.torch_internals import keep_freed_memory

torch.set_num_threads(1)
os.fsync = lambda _: None  # Only a power cut could tell, and the tests write tens of thousands of files.
# Without an endpoint and keys, a client would ask the cloud's metadata address, or use the developer's own account.
# So every test has dummy keys, and a closed port on loopback.
os.environ.update(environment_for(9))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["VITKILN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def cache_of_module(own_cache, tmp_path_factory):
    """Each new index looks at all that the cache holds, which would grow with the whole suite."""
    os.environ["VITKILN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def outside_data():
    if "VITKILN_TEST_DATA" not in os.environ:
        pytest.skip("VITKILN_TEST_DATA is not set to a folder with photos/ and exif/")
    return Path(os.environ["VITKILN_TEST_DATA"])


@pytest.fixture(scope="session")
def photos(outside_data):
    return outside_data / "photos"


@pytest.fixture(scope="session")
def small_set(tmp_path_factory):
    """51 training and 10 validation images in three classes. Tests must not change it."""
    return write_folders(tmp_path_factory.mktemp("small"), train=17, val=(4, 3, 3))


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A small data set with its teacher and store. A test that changes any of them takes the copy in `saved`."""
    project = Project.create(tmp_path_factory.mktemp("saved"), train=7, suffix=".bmp")
    project.run("save-logits")
    return project


@pytest.fixture
def saved(original, tmp_path):
    """Store and data, both moved since they were saved."""
    return original.copy_to(tmp_path / "moved")


@pytest.fixture
def no_inspection(monkeypatch):
    """For tests that count reads. A start reads a sample of the images, which is all of a small set."""
    monkeypatch.setattr("vitkiln.data.inspection.SAMPLE", 0)


@pytest.fixture(scope="module", autouse=True)
def no_reports_unless_marked(request):
    """A page takes most of a second, and a thousand tests train. Jobs in other processes still write theirs."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("reports"):
            patch.setattr("vitkiln.engine.training.trainer.report_on_run", lambda *_: None)
            for command in ("evaluate", "probe", "audit"):
                patch.setattr(f"vitkiln.scripts.{command}.write_report", lambda *_, **__: None)
        else:  # A failure would only be a warning.
            patch.setattr("vitkiln.engine.report.page.SPARED", ())
        yield


@pytest.fixture(autouse=True)
def no_stale_log_handlers():
    """A command run in this process logs to a stream that pytest closes after the test."""
    yield
    logging.getLogger("vitkiln").handlers = []
    logging.getLogger("vitkiln").propagate = True


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip each test that does slow work")


@pytest.fixture(scope="session", autouse=True)
def skip_slow_work(request):
    """A test is skipped at the moment when it would start, so that no test needs a mark."""

    def skip(*_, **__):
        pytest.skip("--quick does not train, save logits, trace a model or start a process")

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--quick"):
            patch.setattr("vitkiln.engine.training.trainer.prepared_run", skip)
            patch.setattr("torch.optim.Optimizer.__init__", skip)
            patch.setattr("vitkiln.engine.training.save_logits.resolve_for_teacher", skip)
            patch.setattr("torch.onnx.export", skip)
            patch.setattr("multiprocessing.process.BaseProcess.start", skip)
            patch.setattr("subprocess.Popen.__init__", skip)
        yield


def pytest_collection_finish():
    gc.freeze()  # The imported libraries hold a million objects, which every full collection would walk.
    gc.set_threshold(20_000)
    keep_freed_memory()


def pytest_runtest_setup(item):
    if "gpu" in item.keywords and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
