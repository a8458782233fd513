import pytest

from helpers.configs import tiny_config
from vitkiln.utils import machine


@pytest.mark.parametrize(
    ("files", "workers"),
    [
        ({"cpu.max": "max 100000"}, 32),
        ({"cpu.max": "250000 100000"}, 3),
        ({"pod/cpu.max": "800000 100000", "pod/job/cpu.max": "max 100000"}, 7),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_automatic_workers_respect_a_containers_quota(tmp_path, monkeypatch, files, workers):
    for name, text in (files | {"own": "0::/pod/job\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(machine, "usable_cores", lambda: 96)
    assert workers == tiny_config("", {"DATA.NUM_WORKERS": "auto"}).DATA.NUM_WORKERS
