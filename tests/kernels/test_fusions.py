"""The kernel table's count of plain XLA's bytes."""

import pytest

from kernel_figures.fusions import count_fusions
from kernel_figures.transfers import Uncountable

PROGRAM = """
%fused (a: f32[999]) -> f32[999] {
  ROOT %a = f32[999]{0} negate(%a)
}

ENTRY %main (x: bf16[4,8], w: bf16[10,8,16]) -> f32[4] {
  %x = bf16[4,8]{1,0:T(8,128)(2,1)} parameter(0)
  %w = bf16[10,8,16]{2,1,0} parameter(1), metadata={op_name="w"}
  %copy-start = (bf16[4,8]{1,0:S(1)}, bf16[4,8]{1,0}, u32[]{:S(2)}) copy-start(%x)
  %copy-done = bf16[4,8]{1,0:T(8,128)(2,1)S(1)} copy-done(%copy-start)
  %fusion.1 = bf16[4,16]{1,0} fusion(%w, %copy-done), kind=kCustom, metadata={op_name="jit(f)/ragged_dot_general"}
  %bitcast = bf16[64]{0} bitcast(%fusion.1)
  ROOT %fusion.2 = (f32[4]{0}, pred[]) fusion(%bitcast), kind=kLoop, calls=%fused
}
"""


def test_each_operation_moves_its_operands_and_result_unless_they_are_in_vmem():
    assert count_fusions(PROGRAM) == 64 + (2560 + 128) + (128 + 16 + 1)
    assert count_fusions(PROGRAM) - count_fusions(PROGRAM, ragged_share=0.3) == 7 * 256


def test_a_loop_is_not_guessed_at():
    with pytest.raises(Uncountable, match="while"):
        count_fusions(PROGRAM.replace(" bitcast(", " while("))
