import json

import pytest

from pagedmoe.cli.main import main
from pagedmoe.compare.planner.launches import count_launches, count_waits, layer_launches, parse_thunks

# In the form of XLA's dump, whose indents and headings are as irregular as these.
DUMP = """\
000: kCommandBuffer [source | next=003 (1)]
    001: kCustomKernel [source | sink] kernel=first
    002: kCopy [source | sink] kCopy
003: kWhile [prev=000 (1) | next=000 (1)]
condition:
    004: kCustomKernel [source | sink] kernel=more_layers
  body:
    000: kCommandBuffer [source | sink]
        005: kAsyncStart [source | next=007 (1)] stream=computation_stream[1]
            006: kCustomCall [source | sink] kCustomCall
        007: kAsyncDone [source | sink] async_id=5
        010: kConditional [source | sink]
          false_branch:
            008: kCopy [source | sink] kCopy
            009: kCopy [source | sink] kCopy
          true_branch:
            011: kCopy [source | sink] kCopy
    012: kWhile [source | sink]
condition:
        013: kCustomKernel [source | sink] kernel=more_misses
      body:
        014: kCopy [source | sink] kCopy
017: kConditional [prev=003 (1) | sink]
  false_branch:
    No thunks.  true_branch:
    016: kConditional [source | sink]
      false_branch:
        015: kCopy [source | sink] kCopy
      true_branch:
        018: kCopy [source | sink] kCopy
"""


def test_launches_follow_loops_and_waits_are_the_decisions_outside_graphs():
    thunks = parse_thunks(DUMP, {3: 10})
    assert (layer_launches(thunks), count_launches(thunks), count_waits(thunks)) == (4, 2 + 10 * 4, 10 + 2)


@pytest.mark.compiler
def test_a_paged_token_on_a_gpu_takes_fifteen_launches_a_layer_and_no_wait(capsys):
    flags = ["--model=qwen3-30b-a3b", "--platform=gpu-h100-1", "--workload=single-stream", "--resident_experts=0.5"]
    assert main(["plan", *flags, "--max_num_batched_tokens=1", "--compile", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["compiled"]["decode_launches"] // 48 == 15 and answer["compiled"]["host_waits"] == 0
    assert answer["compiled"]["device"] <= answer["memory"]["reserved"]
