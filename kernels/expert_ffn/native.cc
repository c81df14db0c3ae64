#include "../native/experts.h"

namespace pagedmoe {

template <typename Weights>
static ffi::Error expert_ffn(ffi::ThreadPool pool, bool gelu, Values weights, Indices blocks, Indices slots,
                             Indices size, Values rows, Values /* aliases out */, ffi::Result<Values> out,
                             ffi::Result<Values> inner) {
  RunsOf<Weights> runs(pool, weights, blocks, slots, size, {rows}, inner->dimensions()[2]);
  run_forward(runs, Activation(gelu), as_rows(rows), nullptr, as_rows(*inner), as_rows(*out));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_expert_ffn, expert_ffn<Operand>,
                              bind_experts().Arg<Values>().Arg<Values>().Ret<Values>().Ret<Values>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_packed_expert_ffn, expert_ffn<PackedOperand>,
                              bind_experts().Arg<Values>().Arg<Values>().Ret<Values>().Ret<Values>());

}  // namespace pagedmoe
