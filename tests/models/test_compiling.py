"""`COMPILE`. Most tests only count the graphs, and run them uncompiled."""

import copy

import pytest
import torch
from torch import nn

from helpers.configs import NAFLEX, ROOT, SGD, tiny_config, words
from helpers.runs import assert_same, checkpoint, metrics, train
from helpers.teachers import write_teacher
from vitkiln.config import load_config
from vitkiln.models import build_model
from vitkiln.models.compiling import CompiledBlocks, blocks_of, compiles
from vitkiln.models.spec import ModelSpec

COMPILE, CUDA = {"COMPILE": True}, torch.device("cuda")


@pytest.fixture
def graphs(monkeypatch):
    """A graph break is an error."""
    made, compile = [], torch.compile
    torch._dynamo.reset()
    backend = lambda graph, _: made.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda run, **more: compile(run, backend=backend, fullgraph=True, **more))
    monkeypatch.setattr("vitkiln.models.compiling.compile_error", lambda: ())
    return made


def test_compiled_training_follows_eager(small_set, tmp_path, graphs):
    for compiled in (False, True):
        train(small_set, tmp_path / str(compiled), SGD, {"COMPILE": compiled})
    assert len(graphs) == 1
    weights = (checkpoint(tmp_path / name, "ckpt_epoch_0.pth")["model"] for name in ("False", "True"))
    assert_same(*weights, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("settings", [{"DATA.NAFLEX.FILL": True}, {"DATA.NAFLEX.PATCH_SIZE_CHOICES": [4, 6]}])
def test_all_blocks_share_the_graphs_of_a_length(small_set, tmp_path, graphs, settings):
    deep = {"MODEL.NAFLEXVIT.DEPTH": 6, "MODEL.DROP_PATH_RATE": 0.3, "TRAIN.EPOCHS": 1, "DATA.BATCH_SIZE": 4}
    train(small_set, tmp_path, NAFLEX, COMPILE, deep, settings)
    assert len(graphs) == 2 * 2  # At each of two lengths, the first block differs: it has no drop path.


def test_an_online_teacher_is_compiled_too(small_set, tmp_path, graphs):
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    train(small_set, tmp_path, SGD, COMPILE, {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.SKIP_EVAL": True})
    assert len(graphs) > 1


def test_a_hook_inside_one_block_is_called(graphs):
    model, seen = build_model(tiny_config("", {"MODEL.DROP_PATH_RATE": 0})), []
    with CompiledBlocks(model).installed():
        for step in range(3):
            with model.blocks[1].mlp.register_forward_hook(lambda *_, step=step: seen.append(step)):
                model(torch.zeros(2, 3, 48, 48))
    assert seen == [0, 1, 2] and len(graphs) == 1


def test_drop_path_keeps_its_rate_and_scale_and_the_model_is_plain_afterwards(graphs):
    model = build_model(tiny_config("", {"MODEL.DROP_PATH_RATE": 0.25}))
    with CompiledBlocks(model).installed():
        kept = model.blocks[1].drop_path1(torch.ones(4000, 2, 2))
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3]) and kept.mean() == pytest.approx(1, abs=0.03)
    assert (kept.amin((1, 2)) == kept.amax((1, 2))).all()
    assert not any("forward" in vars(module) for module in copy.deepcopy(model).modules())


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_run_goes_on_if_compiling_fails(small_set, tmp_path, monkeypatch, capsys, checkpoints):
    def backend(graph, _):
        if made:
            raise RuntimeError("no compiler")
        made.append(graph)
        return graph

    made, compile = [], torch.compile
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda run, **options: compile(run, backend=backend, **options))
    train(small_set, tmp_path, NAFLEX, COMPILE, {"TRAIN.USE_CHECKPOINT": checkpoints})
    assert capsys.readouterr().out.count("Compiling failed") == 1 and len(metrics(tmp_path, "val")) == 2


def test_auto_is_for_timms_models_on_cuda():
    model = build_model(tiny_config(""))
    assert compiles("auto", model, CUDA) and compiles(True, nn.Linear(1, 1), torch.device("cpu"))
    assert not (compiles("auto", model, torch.device("cpu")) or compiles("auto", nn.Linear(1, 1), CUDA))


def test_every_imagenet_recipe_compiles():
    folders = ("naflex", "swin", "tiny_vit")
    recipes = [path for folder in folders for path in (ROOT / "configs" / folder).glob("*.yaml")]
    recipes += ["timm/deit3_small.yaml", "timm/resnet50_a2.yaml"]
    assert {load_config(str(recipe)).COMPILE for recipe in recipes} == {"auto"}


DEPTHS = {f"MODEL.{kind}.DEPTHS": [1, 2, 1, 1] for kind in ("TINY_VIT", "SWIN", "SWINV2")}


@pytest.mark.parametrize(
    ("recipe", "settings", "blocks"),
    [
        ("naflex/vit_small.yaml", {"MODEL.NAFLEXVIT.DEPTH": 2, "DATA.NAFLEX.EVAL_SEQ_LEN": 16}, 2),
        ("tiny_vit/5m_1k.yaml", DEPTHS, 5),
        ("swin/swin_tiny.yaml", DEPTHS, 5),
        ("swin/swinv2_tiny.yaml", DEPTHS, 5),
        ("timm/deit3_small.yaml", {"MODEL.TIMM.ARGS.depth": 2}, 2),
        ("timm/resnet50_a2.yaml", {"MODEL.TIMM.ARGS.layers": [2, 1, 1, 1], "DATA.IMG_SIZE": 64}, 5),
    ],
)
def test_no_shipped_model_breaks_a_graph(recipe, settings, blocks, graphs):
    config = load_config(recipe, words(settings))
    model = build_model(config).train()
    with CompiledBlocks(model).installed():
        model(ModelSpec.from_config(config).example(2))
    assert len(blocks_of(model)) == blocks and 0 < len(graphs) <= blocks
