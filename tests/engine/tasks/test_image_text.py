import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer, CLIPConfig, CLIPModel

from helpers import layouts
from helpers.configs import NAFLEX, tiny_config
from helpers.fake_gpu import ON_GPU, steps_on_fake_gpu
from helpers.images import picture
from helpers.processes import launch
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln.data import DataError, PromptCollate, Prompts, build_loader
from vitkiln.data.loading.batch import DistinctTexts
from vitkiln.data.loading.parts import TextPart
from vitkiln.data.sampling.samplers import BatchRequest
from vitkiln.engine.tasks.image_text import ImageText
from vitkiln.main import main
from vitkiln.models import build_model
from vitkiln.utils.errors import ModelError

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SGD = {"TRAIN.OPTIMIZER.NAME": "sgd", "TRAIN.BASE_LR": 0.5, "MODEL.DROP_PATH_RATE": 0, "TRAIN.EPOCHS": 1}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Settings for a real tokeniser and a small BERT, in a folder."""
    folder = tmp_path_factory.mktemp("text")
    AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "initializer_range": 0.5,
    }
    AutoModel.from_config(AutoConfig.for_model("bert", **sizes)).save_pretrained(folder)
    return {"TEXT.ENABLED": True, "TEXT.MODEL": folder, "TEXT.EMBED_DIM": 8}


def spoken(text, ids):
    return AutoTokenizer.from_pretrained(text["TEXT.MODEL"]).batch_decode(ids, skip_special_tokens=True)


def test_the_collate_step_equals_the_tokeniser_and_does_not_call_it_again():
    prompts = Prompts(["n01440764", "tabby cat"], MINILM)
    expected = prompts.tokenizer(
        ["this is a photo of tabby cat.", "this is a photo of tench."], padding="max_length", max_length=77
    )
    prompts.tokenizer = None
    batch = PromptCollate(prompts)([(picture(0, 8, 8), 1), (picture(1, 8, 8), 0)])
    assert batch["input_images"].shape == (2, 3, 8, 8)
    assert (batch["input_ids_text"].tolist(), batch["attention_mask_text"].tolist()) == (
        expected["input_ids"],
        expected["attention_mask"],
    )


def test_batches_draw_from_all_templates(small_set, text):
    said = set()
    for batch in build_loader(tiny_config(small_set, text, {"TEXT.TEMPLATES": '["a <>", "one, big <>"]'}))[2]:
        assert batch.input_ids_text.shape == batch.attention_mask_text.shape == (8, 77)
        own = spoken(text, batch.input_ids_text)
        assert own == spoken(text, batch.texts.input_ids[batch.texts.rows])
        assert [each[-3:] for each in own] == [("ant", "bee", "cat")[label] for label in batch.labels]
        said |= set(own)
    assert len(said) == 6


def test_webdataset_captions(small_set, tmp_path, text):
    files = {
        f"{n}.{suffix}": data
        for n in range(8)
        for suffix, data in (("jpg", layouts.encoded(n)), ("txt", b"dog %d" % (n % 4)))
    }
    settings = text, {"DATA.VAL_PATH": small_set, "TRAIN.EPOCHS": 1}
    root = layouts.write(tmp_path / "data", {"train-0.tar": layouts.tar_bytes(files)})
    (batch,) = build_loader(tiny_config(root, *settings))[2]
    assert spoken(text, batch.input_ids_text) == [f"dog {index % 4}" for index in batch.ids]
    assert len(batch.texts.groups.unique()) == 4
    main(run_args(root, tmp_path / "out", *settings))
    assert metrics(tmp_path / "out", "val")[0]["samples"] == 10


def test_the_loss_is_clips_and_counts_one_class_as_positives():
    images, texts = F.normalize(torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0)), dim=2)
    logits = 3 * images @ texts.T

    def loss(groups):
        batch = SimpleNamespace(
            samples=None,
            weights=None,
            step=SimpleNamespace(size=4),
            texts=DistinctTexts(0, 0, torch.arange(4), torch.tensor(groups)),
        )
        return ImageText().train_step(lambda *_: (images, texts, torch.tensor(3.0)), batch)["loss"] / 4

    assert loss([0, 1, 2, 3]) == pytest.approx(
        sum(F.cross_entropy(each, torch.arange(4)) for each in (logits, logits.T)) / 2
    )
    halves = torch.block_diag(*[torch.full((2, 2), 0.5)] * 2)
    assert loss([7, 7, 9, 9]) == pytest.approx(sum(F.cross_entropy(each, halves) for each in (logits, logits.T)) / 2)


def test_the_gradient_on_two_ranks_equals_that_on_one(small_set, tmp_path, text):
    """With an unfrozen tower, and NaFlex steps of 9 images that split unevenly."""
    settings = text, NAFLEX, SGD, {"TEXT.LR_SCALE": 1}
    main(["--batch-size", "4", *run_args(small_set, tmp_path / "one", *settings)])
    launch("--batch-size", 2, *run_args(small_set, tmp_path / "two", *settings), ranks=2)
    one, two = (checkpoint(tmp_path / name, "ckpt_epoch_0.pth") for name in ("one", "two"))
    torch.testing.assert_close(one["model"], two["model"], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(one["optimizer"]["state"], two["optimizer"]["state"], rtol=1e-2, atol=1e-4)
    start = AutoModel.from_pretrained(text["TEXT.MODEL"]).encoder.layer[0].output.dense.weight
    assert not torch.equal(one["model"]["text.encoder.layer.0.output.dense.weight"], start)
    assert one["model"]["log_scale"] != pytest.approx(2.65926, abs=1e-5)


def test_a_trained_model_classifies_by_the_nearest_prompt_and_teaches(small_set, tmp_path, text, capsys):
    main(run_args(small_set, tmp_path / "out", text, SGD, {"TEXT.FROZEN": True, "TRAIN.EMA_DECAY": 0.5}))
    path = next(tmp_path.glob("out/*/*/ckpt_best.pth"))
    model = build_model(tiny_config(small_set, text, {"MODEL.PRETRAINED": path})).eval()
    tokens = AutoTokenizer.from_pretrained(text["TEXT.MODEL"])(
        [f"this is a photo of {name}." for name in ("ant", "bee", "cat")], return_tensors="pt"
    )
    prompts = model.text_projection(
        AutoModel.from_pretrained(text["TEXT.MODEL"]).eval()(**tokens).last_hidden_state.mean(1)
    )
    ((samples, labels),) = build_loader(tiny_config(small_set, {"DATA.BATCH_SIZE": 10}))[3]
    logits = model.log_scale.exp() * F.cosine_similarity(model.image(samples)[:, None], prompts, dim=2)
    main(["--eval", "--resume", str(path)])
    assert [line["loss"] for line in metrics(tmp_path / "out", "val")] == pytest.approx(
        [F.cross_entropy(logits, labels).item()] * 2, abs=1e-4
    )
    capsys.readouterr()
    main(["predict", "--resume", str(path), str(small_set / "val/ant"), "--format", "json"])
    assert json.loads(capsys.readouterr().out)[0]["top"][0]["probability"] == pytest.approx(
        logits[0].softmax(0).max().item(), abs=1e-4
    )

    main(["export", "--resume", str(path), "--to", str(tmp_path / "exported")])
    assert_same(load_file(tmp_path / "exported/model.safetensors"), model.state_dict())

    teacher = {
        "DISTILL.TEACHER": path.with_name("config.yaml"),
        "DISTILL.TEACHER_WEIGHTS": path,
        "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "logits",
    }
    for command in ("save-logits", "train"):
        main([command, *run_args(small_set, tmp_path / "student", teacher, SGD)])
    assert metrics(tmp_path / "student", "val")[0]["teacher_acc1"] == metrics(tmp_path / "out", "val")[0]["acc1"]


def test_clips_own_text_tower(tmp_path, text):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    clip = CLIPModel(CLIPConfig(text_config={**sizes, "eos_token_id": 102}, vision_config=sizes)).eval()
    clip.save_pretrained(tmp_path)
    model = build_model(tiny_config("", text, {"TEXT.MODEL": tmp_path}))
    ids, mask = torch.tensor([[101, 5, 102, 0]]), torch.tensor([[1, 1, 1, 0]])
    expected = model.text_projection(clip.text_model(ids[:, :3]).last_hidden_state[:, -1])
    torch.testing.assert_close(model.embed_texts(ids, mask), F.normalize(expected))


def test_the_missing_extra_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(DataError, match=r"pip install '\.\[text\]'"):
        Prompts(["cat"])


def test_trading_batch_size_for_accumulation_is_a_change(small_set, tmp_path, text):
    train(small_set, tmp_path, text, SGD)
    with pytest.raises(SystemExit, match="ACCUMULATION_STEPS: 1 in the checkpoint, 2 in this config"):
        train(small_set, tmp_path, text, SGD, {"TRAIN.EPOCHS": 2, "DATA.BATCH_SIZE": 4, "TRAIN.ACCUMULATION_STEPS": 2})
    with pytest.raises(SystemExit, match="0 for a single one"):
        train(small_set, tmp_path / "new", text, {"DATA.BATCH_SIZE": 1, "TRAIN.ACCUMULATION_STEPS": 8})


def test_a_tower_that_pools_the_last_position_keeps_its_padding(small_set, tmp_path, text):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    siglip = AutoModel.from_config(AutoConfig.for_model("siglip", text_config=sizes, vision_config=sizes)).eval()
    siglip.save_pretrained(tmp_path)
    settings = text, {"TEXT.MODEL": tmp_path, "TEXT.TOKENIZER": text["TEXT.MODEL"]}
    with pytest.raises(ModelError, match="takes 64 tokens"):
        build_model(tiny_config("", *settings))
    config = tiny_config(small_set, *settings, {"TEXT.MAX_LENGTH": 64})
    batch, model = next(iter(build_loader(config)[2])), build_model(config)
    expected = model.text_projection(siglip.text_model(batch.input_ids_text, batch.attention_mask_text).pooler_output)
    ours = model.embed_texts(batch.texts.input_ids, batch.texts.attention_mask)[batch.texts.rows]
    torch.testing.assert_close(ours, F.normalize(expected))


def test_a_step_needs_no_value_from_the_device(small_set, text, tmp_path, monkeypatch):
    class Tower(nn.Embedding):
        """Hugging Face's towers read their mask back themselves, to see whether they can leave it out."""

        config = SimpleNamespace(hidden_size=4)

        def forward(self, input_ids, attention_mask):
            return SimpleNamespace(last_hidden_state=super().forward(input_ids))

    monkeypatch.setattr("vitkiln.models.image_text._text_tower", lambda _: Tower(40_000, 4))
    assert torch.bfloat16 in steps_on_fake_gpu(tiny_config(small_set, text, ON_GPU, {"OUTPUT": tmp_path}), monkeypatch)


def test_texts_for_compiling_come_in_few_shapes_and_say_the_same():
    prompts = Prompts([" ".join(["cat"] * count) for count in range(1, 20)], "sentence-transformers/all-MiniLM-L6-v2")
    shapes = set()
    for count in range(1, 20):
        request = BatchRequest(0, None, np.arange(count), np.arange(count))
        fields = TextPart(prompts, 0, few_shapes=True).fields(request, [(label, None) for label in range(count)])
        texts = fields["texts"]
        shapes.add(texts.input_ids.shape)
        assert (texts.input_ids[texts.rows] == fields["input_ids_text"][:, : texts.input_ids.shape[1]]).all()
        assert texts.attention_mask[texts.rows].sum() == fields["attention_mask_text"].sum()
    assert len(shapes) <= 7
