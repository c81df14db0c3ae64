// `group_by_expert`, `list_work` and `combine` for a serving step, where XLA needs some thirty small kernels.
#include "../native/calls.h"

namespace pagedmoe {

// `out` is left unwritten. XLA would clear an array that it made itself.
static ffi::Error group(Indices expert_ids, ffi::Result<Indices> sizes, ffi::Result<Indices> block_experts,
                        ffi::Result<Indices> row_tokens, ffi::Result<Indices> pair_rows, ffi::Result<Values> out) {
  const int64_t experts = sizes->element_count(), pairs = expert_ids.element_count(), top_k = expert_ids.dimensions()[1];
  const int64_t block_rows = row_tokens->dimensions()[1], rows = row_tokens->element_count();
  const int32_t* const ids = expert_ids.typed_data();
  int32_t *const counts = sizes->typed_data(), *const next = workspace<int32_t>(1, experts).data;
  std::fill_n(counts, experts, 0);
  for (int64_t pair = 0; pair < pairs; ++pair) if (ids[pair] < experts) ++counts[ids[pair]];
  int32_t* block = block_experts->typed_data();
  for (int64_t expert = 0; expert < experts; ++expert) {
    next[expert] = (block - block_experts->typed_data()) * block_rows;
    block = std::fill_n(block, divide_up(counts[expert], block_rows), expert);
  }
  std::fill(block, block_experts->typed_data() + block_experts->element_count(), experts);
  std::fill_n(row_tokens->typed_data(), rows, expert_ids.dimensions()[0]);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t row = pair_rows->typed_data()[pair] = ids[pair] < experts ? next[ids[pair]]++ : rows;
    if (row < rows) row_tokens->typed_data()[row] = pair / top_k;
  }
  return ffi::Error::Success();
}

static ffi::Error list_work(Indices block_experts, Indices table, ffi::Result<Indices> blocks, ffi::Result<Indices> slots,
                            ffi::Result<Indices> size) {
  int32_t count = 0;
  for (int64_t block = 0; block < block_experts.element_count(); ++block) {
    const int32_t expert = block_experts.typed_data()[block];
    const int32_t slot = expert < table.element_count() ? table.typed_data()[expert] : -1;
    blocks->typed_data()[block] = slots->typed_data()[block] = 0;
    if (slot >= 0) blocks->typed_data()[count] = block, slots->typed_data()[count++] = slot;
  }
  *size->typed_data() = count;
  return ffi::Error::Success();
}

static ffi::Error combine(ffi::ThreadPool pool, Values rows, ffi::Buffer<ffi::F32> gates, Indices pair_rows,
                          ffi::Result<Values> out) {
  const int64_t hidden = out->dimensions()[1], top_k = gates.dimensions()[1], none = rows.element_count() / hidden;
  parallel_for(pool, out->dimensions()[0], [&](int64_t token) {
    float* const sums = scratch<float>(1, hidden).data;
    for (int64_t choice = 0; choice < top_k; ++choice) {
      const int64_t row = as_rows(pair_rows)[token][choice];
      const Floats gate = as_rows(gates)[token][choice] - Floats{};
      const int64_t ahead = std::min<int64_t>(as_rows(pair_rows)[token][std::min(choice + 1, top_k - 1)], none - 1);
      for (int64_t n = 0; n < hidden && row < none; n += kStep) {
        __builtin_prefetch(as_rows(rows)[ahead] + n);
        const Pairs values = load<Pairs>(as_rows(rows)[row] + n);
        store(sums + n, load<Floats>(sums + n) + evens(values) * gate);
        store(sums + n + kLanes, load<Floats>(sums + n + kLanes) + odds(values) * gate);
      }
    }
    write_sums(sums, hidden, as_rows(*out)[token]);
  });
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagedmoe_group, group,
    ffi::Ffi::Bind().Arg<Indices>().Ret<Indices>().Ret<Indices>().Ret<Indices>().Ret<Indices>().Ret<Values>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_list_work, list_work,
                              ffi::Ffi::Bind().Arg<Indices>().Arg<Indices>().Ret<Indices>().Ret<Indices>().Ret<Indices>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagedmoe_combine, combine,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Values>().Arg<ffi::Buffer<ffi::F32>>().Arg<Indices>().Ret<Values>());

}  // namespace pagedmoe
