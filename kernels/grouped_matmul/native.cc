#include "../native/calls.h"

namespace pagedmoe {

// Calls `task(first row, the factor of its expert)` for each used block of `block_rows` rows.
template <typename Task>
static void across_blocks(ffi::ThreadPool& pool, const Values& factor, const Indices& owners, int64_t block_rows,
                          const Task& task) {
  parallel_for(pool, owners.element_count(), [&](int64_t block) {
    const int64_t expert = owners.typed_data()[block], rank = factor.dimensions()[1];
    if (expert < factor.dimensions()[0]) task(block * block_rows, as_rows(factor).from(expert * rank));
  });
}

static ffi::Error lora_shrink(ffi::ThreadPool pool, Values rows, Values factor, Indices owners,
                              ffi::ResultBuffer<ffi::F32> low) {
  const int64_t block_rows = rows.dimensions()[1], rank = factor.dimensions()[1], wide = factor.dimensions()[2];
  across_blocks(pool, factor, owners, block_rows, [&](int64_t first, Operand own) {
    multiply_transposed(as_rows(rows).from(first), own, block_rows, rank, wide, as_rows(*low).from(first));
  });
  return ffi::Error::Success();
}

// The rank is even.
static ffi::Error lora_expand(ffi::ThreadPool pool, Values low, Values factor, Indices owners,
                              ffi::Result<Values> rows) {
  const int64_t block_rows = low.dimensions()[1], rank = factor.dimensions()[1], wide = factor.dimensions()[2];
  across_blocks(pool, factor, owners, block_rows, [&](int64_t first, Operand own) {
    Matrix<float> sums = scratch<float>(block_rows, wide);
    multiply_add(as_rows(low).from(first), own, block_rows, wide, rank, sums);
    for (int64_t row = 0; row < block_rows; ++row) write_sums(sums[row], wide, as_rows(*rows)[first + row]);
  });
  return ffi::Error::Success();
}

// `low` is transposed, [B, r, M], and M is even. One task adds all of an expert's blocks, in order.
static ffi::Error lora_outer(ffi::ThreadPool pool, Values low, Values rows, Indices owners,
                             ffi::ResultBuffer<ffi::F32> gradient) {
  const int64_t block_rows = rows.dimensions()[1], rank = low.dimensions()[1], wide = rows.dimensions()[2];
  parallel_for(pool, gradient->dimensions()[0], [&](int64_t expert) {
    Matrix<float> sums = scratch<float>(rank, wide), out = as_rows(*gradient).from(expert * rank);
    for (size_t block = 0; block < owners.element_count(); ++block) {
      if (owners.typed_data()[block] != expert) continue;
      const Operand own = as_rows(rows).from(block * block_rows);
      multiply_add(as_rows(low).from(block * rank), own, rank, wide, block_rows, sums);
    }
    for (int64_t row = 0; row < rank; ++row) {
      for (int64_t n = 0; n < wide; ++n) out[row][n] = sums[row][n / kStep * kStep + n % 2 * kLanes + n % kStep / 2];
    }
  });
  return ffi::Error::Success();
}

static auto bind_lora() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Values>().Arg<Values>().Arg<Indices>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_lora_shrink, lora_shrink, bind_lora().Ret<ffi::Buffer<ffi::F32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_lora_expand, lora_expand, bind_lora().Ret<Values>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_lora_outer, lora_outer, bind_lora().Ret<ffi::Buffer<ffi::F32>>());

}  // namespace pagedmoe
