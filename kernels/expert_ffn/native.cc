#include "../native/experts.h"

namespace pagedmoe {

// `x` [T, H] has the tokens, and `row_tokens` [B, M] the one in each row, or T for padding.
template <typename Weights>
static ffi::Error expert_ffn(bool gelu, ffi::ThreadPool pool, Layouts layouts, ffi::AnyBuffer weights, Indices blocks,
                             Indices slots, Indices size, Values x, Indices row_tokens, Values /* aliases out */,
                             ffi::Result<Values> out, ffi::Result<Values> inner) {
  if (!*size.typed_data()) return ffi::Error::Success();
  const int64_t tokens = x.dimensions()[0];
  RunsOf<Weights> runs({pool, layouts, weights, blocks, slots, size}, *inner, *out,
                       [&](int64_t row) { return row_tokens.typed_data()[row] >= tokens; });
  runs.skip_padding();
  const Rows rows(as_rows(x), row_tokens.typed_data());
  run_forward(runs, Activation(gelu), runs.kCoded ? with_rounded(pool, rows, tokens, *layout_at(layouts, 0)) : rows, nullptr, *inner,
              as_rows(*out));
  return ffi::Error::Success();
}

static auto bind_ffn() { return bind_experts().Arg<Values>().Arg<Indices>().Arg<Values>().Ret<Values>().Ret<Values>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_coded_expert_ffn, expert_ffn<CodedOperand>, bind_ffn());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_expert_ffn, expert_ffn<Operand>, bind_ffn());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_packed_expert_ffn, expert_ffn<PackedOperand>, bind_ffn());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_int8_expert_ffn, expert_ffn<QuantisedOperand<8>>, bind_ffn());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_int4_expert_ffn, expert_ffn<QuantisedOperand<4>>, bind_ffn());

// The three below are `group_by_expert`, `list_work` and `combine`, for which XLA needs some thirty small kernels.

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
    const int32_t expert = block_experts.typed_data()[block], slot = expert < table.element_count() ? table.typed_data()[expert] : -1;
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
      for (int64_t n = 0; n < hidden && row < none; n += kStep) {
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
    pagedmoe_group, group, ffi::Ffi::Bind().Arg<Indices>().Ret<Indices>().Ret<Indices>().Ret<Indices>().Ret<Indices>().Ret<Values>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_list_work, list_work,
                              ffi::Ffi::Bind().Arg<Indices>().Arg<Indices>().Ret<Indices>().Ret<Indices>().Ret<Indices>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagedmoe_combine, combine,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Values>().Arg<ffi::Buffer<ffi::F32>>().Arg<Indices>().Ret<Values>());

typedef Bf16 Eight __attribute__((vector_size(16)));

// Half of the lanes of a and of b, from kFirst on, in turns.
template <int kFirst, int... kLane>
static INLINE Eight interleaved(Eight a, Eight b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * 8)...);
#else
  return __builtin_shuffle(a, b, Eight{(kFirst + kLane / 2 + kLane % 2 * 8)...});
#endif
}

static INLINE void transpose_eight(Operand in, Matrix<Bf16> out) {
  constexpr auto lanes = std::make_integer_sequence<int, 8>();
  Eight rows[4][8];
  UNROLL for (int i = 0; i < 8; ++i) rows[0][i] = load<Eight>(in[i]);
  UNROLL for (int turn = 0; turn < 3; ++turn) {
    UNROLL for (int i = 0; i < 4; ++i) {
      rows[turn + 1][2 * i] = interleaved<0>(rows[turn][i], rows[turn][i + 4], lanes);
      rows[turn + 1][2 * i + 1] = interleaved<4>(rows[turn][i], rows[turn][i + 4], lanes);
    }
  }
  UNROLL for (int i = 0; i < 8; ++i) store(out[i], rows[3][i]);
}

// For the down matrix, which an expert holds transposed. Both sizes are multiples of 32, a cache line.
extern "C" void pagedmoe_transpose(const Bf16* source, int64_t stride, int64_t rows, int64_t columns, Bf16* target) {
  const Operand in{source, stride};
  const Matrix<Bf16> out{target, rows};
  for (int64_t top = 0; top < rows; top += 32) {
    for (int64_t n = 0; n < columns; n += 8) {
      UNROLL for (int i = 0; i < 8; ++i) __builtin_prefetch(in[top + 32 + n % 32 + i] + n / 32 * 32);
      for (int64_t m = top; m < top + 32; m += 8) transpose_eight(in.from(m, n), out.from(n, m));
    }
  }
}

}  // namespace pagedmoe
