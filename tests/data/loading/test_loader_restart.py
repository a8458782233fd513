"""A loader goes on from its `state_dict`."""

import pytest
import torch

from helpers.configs import NAFLEX, tiny_config
from vitkiln.data import (
    DataError,
    build_loader,
)


def test_a_loader_restarts_mid_epoch(small_set, tmp_path):
    def fresh(*settings):
        return build_loader(tiny_config(small_set, NAFLEX, {"DATA.BATCH_SIZE": 2, "DATA.NUM_WORKERS": 1}, *settings))[2]

    loader, whole = fresh(), []
    loader.sampler.set_epoch(3)
    for number, batch in enumerate(loader):
        whole.append(tuple(batch))
        if number == 4:
            torch.save(loader.state_dict(), tmp_path / "state")
    again, state = fresh(), torch.load(tmp_path / "state", weights_only=True)
    again.load_state_dict(state)
    again.sampler.set_epoch(state["epoch"])
    torch.testing.assert_close(list(map(tuple, again)), whole[5:], rtol=0, atol=0)
    again.sampler.set_epoch(3)
    assert len(again) == len(whole)
    with pytest.raises(DataError, match="SEED: 0 in the state, 1 in this config"):
        fresh({"DATA.SEED": 1}).load_state_dict(state)
