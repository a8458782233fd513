"""The manual's links. tests/guides runs its commands."""

import re

import pytest

from helpers.configs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def links(page):
    """The file and the anchor of each link within the project."""
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        yield (page.parent / name if name else page).resolve(), anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_configs_exist(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target
    for name in re.findall(r"configs/[\w/]+\.yaml", page.read_text()):
        assert (ROOT / name).exists()


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(PAGES[0])}


def test_the_architecture_names_only_files_and_code_that_exist():
    text = (ROOT / "docs/architecture.md").read_text().partition("Some tests skip")[0]
    folders = ("data", "engine", "models", "scripts", "utils")
    source = [*ROOT.glob("*.py"), *(path for name in folders for path in (ROOT / name).rglob("*.py"))]
    paths = [*source, *ROOT.glob("tests/**/*.py"), *ROOT.glob("configs/*"), *ROOT.glob("vitkiln/*")]
    for name in re.findall(r"`([a-z_/]+(?:\.py|/))`", text):
        assert any(f"/{name}" in str(path) for path in paths), name
    defined = set(re.findall(r"(?:def|class) (\w+)", "".join(path.read_text() for path in source)))
    names = re.findall(r"`([A-Z][a-z]\w+|[a-z]+_[a-z_]+)(?!\.py)(?:\.(\w+))?`", text)
    assert len(names) > 20
    assert {word for pair in names for word in pair} - defined <= {"", "DataLoader"}
