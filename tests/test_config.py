import re
import subprocess
import sys
from argparse import Namespace

import pytest

from helpers.configs import ROOT
from vitkiln.config import (
    CODE_KEYS,
    SCHEMA,
    config_values,
    dump_config,
    get_config,
    layer_of,
    load_config,
    saved_values,
    with_settings,
    with_values,
)
from vitkiln.scripts.commands import parse_args
from vitkiln.utils.config.schema import Fact, Layer
from vitkiln.utils.errors import ConfigError
from vitkiln.utils.log import log_to_console


def load(tmp_path, text, opts=None):
    (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(tmp_path / "run.yaml", opts)


def test_defaults_are_swins(tmp_path):
    config = load(tmp_path, "")
    assert (config.DATA.BATCH_SIZE, config.DATA.IMG_SIZE, config.TRAIN.EPOCHS) == (128, 224, 300)
    assert (config.TRAIN.BASE_LR, config.AUG.MIXUP, config.AUG.AUTO_AUGMENT) == (5e-4, 0.8, "rand-m9-mstd0.5-inc1")
    assert config.is_frozen()


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("AUG.MIXUP", "0", 0.0),
        ("TRAIN.BASE_LR", "1e-3", 0.001),
        ("TRAIN.EPOCHS", "3e1", 30),
        ("TEST.CROP", "false", False),
        ("TEST.CROP", "No", False),
        ("TAG", "123", "123"),
        ("TAG", "007", "007"),
        ("TAG", "1.10", "1.10"),
        ("DATA.INTERPOLATION", "BILINEAR", "bilinear"),
        ("TRAIN.OPTIMIZER.BETAS", "(0.9, 0.95)", [0.9, 0.95]),
        ("DATA.NAFLEX.TRAIN_SEQ_LENS", "[64, 128]", [64, 128]),
        ("DATA.NAFLEX.TRAIN_SEQ_LENS", "64", [64]),
        ("DATA.TABLE.VAL_VALUES", '["val", "hold out"]', ["val", "hold out"]),
        ("AUG.CUTMIX_MINMAX", "None", None),
        ("AUG.AUTO_AUGMENT", "None", "none"),
        (
            "MODEL.TIMM.ARGS",
            "{init_values: 1e-5, qk_norm: true, pool: avg}",
            {"init_values": 1e-5, "qk_norm": True, "pool": "avg"},
        ),
    ],
)
def test_harmless_spellings(tmp_path, key, text, value):
    nested = "".join(f"\n{'  ' * depth}{name}:" for depth, name in enumerate(key.split("."))) + f" {text}"
    for config in (
        load(tmp_path, nested),
        load(tmp_path, "", [key, text]),
        load(tmp_path, "", [f"{key.lower()}={text}"]),
    ):
        for name in key.split("."):
            config = config[name]
        assert config == value
        assert isinstance(config, type(value))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    config = load(tmp_path, "TAG: é\r\n\r\nDATA:\r\n  BATCH_SIZE: 4\r\n".encode(encoding))
    assert (config.TAG, config.DATA.BATCH_SIZE) == ("é", 4)


def test_flags_win_over_opts_over_file_over_bases(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.yaml").write_text("BASE: b.yaml\nSEED: 1\nPRINT_FREQ: 1\nSAVE_FREQ: 1\nTAG: a")
    (tmp_path / "sub/b.yaml").write_text("BASE: ['']\nSEED: 9\nDATA: {SEED: 9}")
    (tmp_path / "run.yaml").write_text("PRINT_FREQ: 2\nSAVE_FREQ: 2\nTAG: file\nBASE: [sub/a.yaml]")
    flags = [
        "--cfg",
        str(tmp_path / "run.yaml"),
        "--tag",
        "flag",
        "--disable_amp",
        "--opts",
        "SAVE_FREQ",
        "3",
        "TAG",
        "opts",
    ]
    config = get_config(parse_args(flags))
    assert (config.DATA.SEED, config.SEED, config.PRINT_FREQ, config.SAVE_FREQ, config.TAG) == (9, 1, 2, 3, "flag")
    assert not config.AMP_ENABLE
    assert get_config(Namespace(cfg=flags[1], batch_size=3)).DATA.BATCH_SIZE == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("DATA: {BATCHSIZE: 4}", "unknown key DATA.BATCHSIZE. Did you mean DATA.BATCH_SIZE"),
        ("TRAIN: {BATCH_SIZE: 4}", "Did you mean DATA.BATCH_SIZE"),
        ("DATA: {SEED: 1}\nDATA: {IMG_SIZE: 2}", "line 2: duplicate key DATA"),
        ("DATA: {SEED: 1, seed: 2}", "duplicate key DATA.SEED"),
        ("BASE: run.yaml", "BASE forms a cycle"),
        ("BASE: gone.yaml", "BASE: cannot read .*gone.yaml"),
        ("AUG: {REPROB: 1.5}", "AUG.REPROB is '1.5', but must be a number of at least 0 and at most 1"),
        ("TRAIN: {BASE_LR: nan}", "TRAIN.BASE_LR"),
        ("DATA: {BATCH_SIZE: 2.5}", "DATA.BATCH_SIZE .* whole number"),
        ("AUG: {REMODE: noise}", "AUG.REMODE .* one of pixel, const, rand"),
        ("AUG: {SCALE: [1, 0.5]}", "AUG.SCALE .* smaller first"),
        ("AUG: {AUTO_AUGMENT: rand-m9-std1}", "AUG.AUTO_AUGMENT"),
        ("TRAIN: {OPTIMIZER: {NAME: adamx}}", "TRAIN.OPTIMIZER.NAME"),
        ("MODEL: {TYPE: swin_moe}", "Swin-MoE"),
        ("MODEL: {SWIN_MLP: {EMBED_DIM: 96}}", "Swin-MLP"),
        ("DATA: {MASK_PATCH_SIZE: 32}", "SimMIM"),
        ("MODEL: {TYPE: swin, SWIN: {APE: true}}", "MODEL.SWIN.APE = True .*can only do False"),
        ("MODEL: {TYPE: swin, SWIN: {QK_SCALE: 0.1}}", "MODEL.SWIN.QK_SCALE"),
        ("MODEL: {TYPE: swinv2, SWINV2: {PATCH_NORM: false}}", "MODEL.SWINV2.PATCH_NORM"),
        ("DATA: 3", "DATA is a group"),
        (
            "MODEL: {TYPE: naflexvit}\nDATA: {NAFLEX: {ENABLED: true, PATCH_SIZE: 8}}",
            "NAFLEX.PATCH_SIZE = 8 .*NAFLEXVIT.PATCH_SIZE = 16",
        ),
        (
            "MODEL: {TYPE: timm, TIMM: {NAME: vit_base_patch32_224}}\nDATA: {NAFLEX: {ENABLED: true}}",
            "the model's is 32",
        ),
        ("DATA: {NAFLEX: {ENABLED: true}}", "takes no patches"),
        ("DATA: {NAFLEX: {PATCH_SIZE_CHOICES: [8, 16], PATCH_SIZE_PROBS: [1]}}", "one weight for each"),
        ("DATA:\n\tSEED: 1", "not valid YAML"),
        ("TAG: &a [*a]", "nesting"),
        ("TAG: " + "[" * 3000, "nesting"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_name_the_file_and_key(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"run.yaml.*{message}"):
        load(tmp_path, text)


def test_swins_command_line(tmp_path, capsys):
    log_to_console(sys.stdout)
    (tmp_path / "run.yaml").write_text(
        "MODEL:\n  TYPE:\n    swin\n  NAME: t\nTRAIN: {LAYER_DECAY: 0.9, ACCUMULATION_STEPS: 0}"
    )
    flags = "--zip --cache-mode part --amp-opt-level O1 --fused_window_process --fused_layernorm --optim fused_lamb"
    config = get_config(
        parse_args(["--cfg", str(tmp_path / "run.yaml"), "--output", "out", "--local_rank", "0", *flags.split()])
    )
    assert (config.OUTPUT, config.TRAIN.LAYER_LR_DECAY, config.TRAIN.OPTIMIZER.NAME) == ("out/t/default", 0.9, "lamb")
    assert capsys.readouterr().out.count("does nothing here") == 4


@pytest.mark.parametrize(
    ("kind", "prefix", "order"), [("swinv2", True, "imagenet-21k-goog"), ("tiny_vit", False, "imagenet-22k")]
)
def test_defaults_follow_the_model_type(tmp_path, kind, prefix, order):
    config = load(tmp_path, f"MODEL: {{TYPE: {kind}}}")
    assert (prefix, order) == (config.TRAIN.LR_SCHEDULER.WARMUP_PREFIX, config.MODEL.CLASS_ORDER_22K)


def test_an_option_without_value_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="SEED has no value"):
        load(tmp_path, "", ["TAG", "x", "SEED"])


def test_demo_is_merged_only_without_data_and_loses_to_options(caplog):
    real = load_config("vit_naflex.yaml", ["DATA.DATA_PATH", "/data"])
    assert (real.TAG, real.MODEL.NAFLEXVIT.DEPTH, real.DATA.DATASET) == ("default", 12, "imagenet")
    demo = load_config("vit_naflex.yaml", ["TRAIN.EPOCHS", 1])
    assert (demo.TAG, demo.DATA.DATASET, demo.TRAIN.EPOCHS) == ("demo", "synthetic", 1)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda path: path.name)
def test_a_resolved_config_loads_as_itself(tmp_path, path):
    config = load_config(path, ["MODEL.TIMM.ARGS.depth", "3"])
    assert load(tmp_path, config.dump()) == config


def test_the_manual_lists_every_key_and_those_that_do_nothing_apart():
    working, ignored = (ROOT / "docs/configuration.md").read_text().split("## Keys that do nothing")
    for part, names in (
        (working, [name for name in SCHEMA.keys if name not in SCHEMA.ignored]),
        (ignored, SCHEMA.ignored),
    ):
        rows = [f"| `{name}` | `{SCHEMA.keys[name].default!r}` | {SCHEMA.keys[name].help} |" for name in names]
        listed = [line for line in part.splitlines() if line.startswith("| `") and line[3].isupper()]
        assert listed == rows, "docs/configuration.md should hold:\n" + "\n".join(rows)


def test_the_keys_facts_do_not_contradict_each_other():
    for name, key in SCHEMA.keys.items():
        assert not (name in CODE_KEYS and key.facts & (Fact.SAFE | Fact.SAFE_FOR_SAME_DATA)), name
        assert Fact.MAY_CHANGE | Fact.NEVER_CHANGES not in key.facts, name
        assert not (key.view and key.facts & (Fact.MAY_CHANGE | Fact.PER_MACHINE)), name


def test_every_augmentation_key_decides_a_stored_view():
    """`AUG.REUNIT` cannot: its other value is refused with a teacher."""
    assert [name for name, key in SCHEMA.keys.items() if name.startswith("AUG.") and not key.view] == ["AUG.REUNIT"]


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("MODEL.TYPE: swin", {"SWIN", "TIMM"}),
        ("MODEL: {TYPE: transformers, TRANSFORMERS: {NAME: a/b}}", {"TRANSFORMERS"}),
        ("MODEL.FACTORY: my.models:build", {"NAFLEXVIT", "TINY_VIT", "SWIN", "SWINV2", "TIMM", "TRANSFORMERS"}),
    ],
)
def test_a_saved_config_leaves_out_only_what_does_nothing(tmp_path, text, blocks):
    config = load(tmp_path, text)
    saved = saved_values(dump_config(config))
    assert {name.split(".")[1] for name in saved if name.startswith("MODEL.") and name.count(".") == 2} == blocks
    left_out = {name for name in SCHEMA.keys.keys() - saved.keys() if not re.fullmatch(r"MODEL\.\w+\.\w+", name)}
    assert left_out == {*SCHEMA.ignored, "TRAIN.ALLOW_CHANGES"}
    assert load(tmp_path, dump_config(config)) == config


def test_each_step_of_the_merge_wins_over_those_that_it_should(tmp_path):
    (tmp_path / "run.yaml").write_text("BASE: finetune.yaml\nSEED: 1\nDATA.INTERPOLATION: lanczos\nTEST.CROP_PCT: none")
    config = with_values(load_config(tmp_path / "run.yaml"), {"TEST.CROP_BORDER": 7})
    resumed = {"SEED": 2, "TRAIN.EPOCHS": 77, "DATA.SEED": 3, "DATA.REGRESSION": True}
    weights = {"DATA.INTERPOLATION": "bilinear", "TEST.CROP_PCT": 0.5, "TEST.CROP_BORDER": 1, "DATA.SEED": 4}
    settings = SCHEMA.parse_values(weights, "w", Layer.WEIGHTS) + SCHEMA.parse_values(resumed, "r", Layer.RESUMED)
    assert layer_of(config, "TRAIN.EPOCHS") == Layer.RECIPE
    config = with_settings(config, settings)
    expected = {
        "SEED": (1, Layer.FILE),
        "TRAIN.EPOCHS": (77, Layer.RESUMED),
        "DATA.SEED": (3, Layer.RESUMED),
        "DATA.INTERPOLATION": ("lanczos", Layer.FILE),
        "TEST.CROP_PCT": (0.5, Layer.WEIGHTS),
        "TEST.CROP_BORDER": (7, Layer.CODE),
    }
    assert {name: (config_values(config)[name], layer_of(config, name)) for name in expected} == expected
    assert config.AUG.HFLIP == 0  # It follows the resumed run's DATA.REGRESSION.


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ("--help", "usage"),
        ("--cfg vit_naflex.yaml --opts TRAIN.EPOCS 1", "Did you mean TRAIN.EPOCHS"),
        ("--cfg vit_naflex.yaml --optim lamb --opts DATA.NAFLEX.PATCH_SIZE 5", "same patch size"),
        ("--resume run --opts SEED x", "must be a whole number"),
    ],
)
def test_help_and_mistakes_wait_for_no_large_library(arguments, printed):
    command = [sys.executable, "-X", "importtime", "main.py", *arguments.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert printed in result.stdout + result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "yaml" in imported and not imported & {"torch", "numpy", "scipy", "sklearn", "matplotlib"}


def test_a_saved_config_keeps_the_users_own_keys(tmp_path):
    config = load(tmp_path, "TRAIN.TASK: my.tasks:build\nCUSTOM: {Width: 3}", ["CUSTOM.depth", "0.5"])
    assert config.CUSTOM == {"Width": 3, "depth": 0.5}
    assert load(tmp_path, dump_config(config)) == config


def test_a_saved_config_keeps_a_teacher_that_was_named_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("output/teacher", "output/student"):
        (tmp_path / folder).mkdir(parents=True)
    saved = tmp_path / "output/student/config.yaml"
    saved.write_text(dump_config(load(tmp_path, "", ["DISTILL.TEACHER", "output/teacher"])))
    assert (tmp_path / load_config(saved).DISTILL.TEACHER) == tmp_path / "output/teacher"
