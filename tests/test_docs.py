"""The docs lead somewhere: their links and anchors resolve, and the repository's paths that they name exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TOPS = ".ci|benchmarks|cli|common|compare|configs|docs|examples|kernels|models|paging|serve|tests|train"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link or image."""
    targets = (target.partition("#") for target in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in target)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


@each_page
def test_links_and_anchors_resolve(page):
    broken = [(file, name) for file, name in links(page) if not file.exists() or (name and name not in anchors(file))]
    assert broken == []


@each_page
def test_named_paths_exist(page):
    """In backticks and in code blocks. A part in capitals, such as `NAME.yaml`, stands for any name."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", page.read_text("utf-8"), re.S))
    paths = re.findall(rf"(?<![\w./-])(?:{TOPS})/[\w./-]*", code)
    assert [path for path in paths if not any(ROOT.glob(re.sub(r"[A-Z]{2,}", "*", path)))] == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert [page for page in PAGES[2:] if page.resolve() not in linked] == []
