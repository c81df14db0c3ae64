"""Imports run one way: between the folders at the top, and among the files and folders inside each folder."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = ["cli", "compare", "train", "serve", "models", "paging", "kernels", "common", "configs"]


def imports():
    """Pairs of modules, as tuples of names. A package's own file is `__init__` inside it."""
    for file in (file for top in ORDER for file in (ROOT / top).rglob("*.py")):
        module = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
                for path in ((*base, alias.name) for alias in node.names):
                    found = (each for each in (path, (*path, "__init__"), base, (*base, "__init__")) if is_file(each))
                    yield module, next(found)


def is_file(module):
    return bool(module) and ROOT.joinpath(*module[:-1], f"{module[-1]}.py").exists()


@pytest.fixture(scope="module")
def graphs():
    """For each folder, which of its files and folders import which others."""
    found = defaultdict(lambda: defaultdict(set))
    for module, imported in imports():
        if module != imported:
            depth = next(index for index, pair in enumerate(zip(module, imported, strict=False)) if pair[0] != pair[1])
            found[module[:depth]][module[depth]].add(imported[depth])
    return found


def test_a_top_folder_imports_only_those_below_it(graphs):
    assert set(graphs[()]) == set(ORDER[:-1])
    for top, imported in graphs[()].items():
        assert imported <= set(ORDER[ORDER.index(top) :]), top


def test_no_folder_has_a_cycle(graphs):
    cycles = {}
    for folder, graph in graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycles["/".join(folder)] = error.args[1]
    assert len(graphs) > 20 and cycles == {}
