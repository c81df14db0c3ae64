import os

import pytest

from pagedmoe.cli.main import main
from pagedmoe.common import cache
from pagedmoe.common.errors import UserError


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEDMOE_CACHE", str(tmp_path))
    for age, name in enumerate(["stores/new", "programs", "experts/old", "checks"]):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").write_bytes(bytes(1000))
        os.utime(tmp_path / name / "file", (1e9 - age,) * 2)
    return tmp_path


def names(root):
    return [entry.name for entry in cache.entries(root)]


def test_it_lists_and_removes(root, capsys):
    assert main(["cache"]) == 0
    assert "stores/new" in capsys.readouterr().out
    assert main(["cache", "--remove=stores,../checks"]) == 1 and len(names(root)) == 3
    assert main(["cache", "--remove=stores,experts/old"]) == 0 and names(root) == ["programs"]
    assert main(["cache", "--remove=all"]) == 0 and not names(root) and (root / "checks").exists()


def test_a_compiler_is_listed_and_removed(root, capsys):
    (compiler := root / "compilers" / "gpu-1").mkdir(parents=True)
    (compiler / "file").write_bytes(bytes(1000))
    assert main(["cache"]) == 0 and "compilers/gpu-1" in capsys.readouterr().out
    assert main(["cache", "--remove=all"]) == 0 and not compiler.exists()


def test_a_store_above_the_usual_limit_gives_way_only_to_another(root):
    os.truncate(root / "stores/new/file", 201 * 2**30)
    cache.make_room(1000, keep=root / "tokens" / "next")
    assert len(names(root)) == 3
    cache.make_room(201 * 2**30, keep=root / "stores" / "next")
    assert names(root) == ["experts/old", "programs"]


def test_the_least_recently_used_make_room(root, monkeypatch):
    monkeypatch.setenv("PAGEDMOE_CACHE_LIMIT", "3KB")
    cache.make_room(500, keep=root / "stores" / "next")
    assert names(root) == ["programs", "stores/new"]
    with pytest.raises(UserError, match="PAGEDMOE_CACHE_LIMIT allows less"):
        cache.make_room(3001, keep=root / "stores" / "next")
    assert len(names(root)) == 2
