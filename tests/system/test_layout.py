"""The rules that keep the tree readable: the order of imports, and one name for each module."""

import ast
import graphlib
import subprocess
import sys

from helpers.configs import ROOT

# Each part imports only from itself and from those before it.
ORDER = [
    "utils",
    "config",
    "data.shapes",
    "data.sources",
    "data.migrations.files",
    "data.labels",
    "data.datasets",
    "data.splits",
    "data.sampling",
    "data.augment",
    "data.render",
    "data.store",
    "data.migrations",
    "data.inspection",
    "data.resolve",
    "data.loading",
    "data.pack",
    "data.build",
    "data.adapters",
    "data",
    "models",
    "engine.checkpoint",
    "engine.device",
    "engine.tasks",
    "engine.advice",
    "engine.inference",
    "engine.teacher",
    "engine.resolve",
    "engine.predictor",
    "engine.probe",
    "engine.audit",
    "engine.report",
    "engine.export",
    "engine.training",
    "engine",
    "scripts",
    "main",
]
TOP_LEVEL = sorted({part.split(".")[0] for part in ORDER})
SOURCE = [path for name in TOP_LEVEL for path in [*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/*.py")]]


def part_of(module):
    return next(part for part in ORDER if f"{module}.".startswith(f"vitkiln.{part}."))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_the_order_of_the_pipeline():
    assert len(SOURCE) > 100
    for path in SOURCE:
        importer = part_of(".".join(["vitkiln", *path.relative_to(ROOT).with_suffix("").parts]))
        assert importer not in ("data", "engine") or path.name == "__init__.py", f"{path} has no place in ORDER"
        for module in imports_of(path):
            assert module.split(".")[0] not in TOP_LEVEL, f"{path} imports {module} by a bare name"
            if module.startswith("vitkiln."):
                imported = part_of(module)
                assert ORDER.index(imported) <= ORDER.index(importer), f"{path} imports {module}"


def test_no_modules_import_each_other_in_a_circle():
    names = {".".join(["vitkiln", *path.relative_to(ROOT).with_suffix("").parts]): path for path in SOURCE}
    graph = {
        name: {each.rpartition(".")[0] for each in imports_of(path)} & names.keys() for name, path in names.items()
    }
    assert "vitkiln.engine.resolve" in graph["vitkiln.engine.training.trainer"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises an error that lists the circle.


def test_the_package_links_to_every_top_level_name():
    links = {path.stem: path.resolve() for path in (ROOT / "vitkiln").iterdir() if path.is_symlink()}
    assert sorted(links) == sorted([*TOP_LEVEL, "configs"])
    assert all(target.parent == ROOT and target.stem == name for name, target in links.items())


def test_bare_and_installed_names_give_the_same_objects():
    program = """
import sys
import config, data, engine, models
import vitkiln.config, vitkiln.data, vitkiln.engine, vitkiln.models

for bare in (config, data, engine, models):
    full = getattr(vitkiln, bare.__name__)
    assert all(getattr(bare, name) is getattr(full, name) for name in full.__all__)
assert not [name for name in sys.modules if name.startswith(("config.", "data.", "engine.", "models.", "utils"))]
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def config_writes(path):
    """Assignments to a key, and calls that change a node. Keys are written in capitals, and nothing else is."""

    def is_key(node):
        name = node.attr if isinstance(node, ast.Attribute) else getattr(getattr(node, "slice", None), "value", "")
        return isinstance(name, str) and name.isupper() and "." not in name

    def leads_to_key(node):
        return isinstance(node, ast.Attribute | ast.Subscript) and (is_key(node) or leads_to_key(node.value))

    for node in ast.walk(ast.parse(path.read_text())):
        is_assigned = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) and leads_to_key(node)
        function = getattr(node, "func", None)
        called = getattr(function, "attr", getattr(function, "id", ""))
        changes_node = called in ("update", "pop", "setdefault", "clear") and leads_to_key(
            getattr(function, "value", 0)
        )
        if is_assigned or changes_node or called in ("set_value", "defrost") or called.startswith("merge_from_"):
            yield ast.unparse(node)


def test_only_config_py_and_build_loader_write_to_a_config(tmp_path):
    planted = [
        'config.DATA["SEED"] = 1',
        "data.SEED += 1",
        'c["TAG"] = 2',
        "c.MODEL.TIMM.ARGS.pop(name)",
        "c.defrost()",
    ]
    (tmp_path / "planted.py").write_text("\n".join(planted))
    assert len(list(config_writes(tmp_path / "planted.py"))) == len(planted)
    writes = {str(path.relative_to(ROOT)): found for path in SOURCE if (found := list(config_writes(path)))}
    assert writes.pop("config.py")
    assert writes.pop("utils/config/rules.py")  # It fills in the values from which config.py makes a config.
    assert writes == {"data/build.py": ["set_value(config, name, settled[name])"]}
