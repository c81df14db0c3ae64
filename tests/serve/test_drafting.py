"""A checkpoint's layer for multi-token prediction makes the drafts, and they change no answer."""

import pytest

from support import drafters, tiny
from support.drafting import Overheard, assert_as_transformers


@pytest.mark.parametrize("name", drafters.NAMES)
def test_each_familys_layer_predicts_what_transformers_does(tmp_path, name):
    run = Overheard(tiny.write_checkpoint(tmp_path, *drafters.with_drafter(name)))
    assert_as_transformers(name, *run.run())
    print(run.engine.counters)
