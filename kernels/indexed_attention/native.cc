// A task first selects one query's groups. Then a task is one key/value head of one query.

#include <numeric>

#include "../native/attention.h"

namespace pagedmoe {

// The rows of one sequence's tokens in the cache.
template <typename Stored>
struct SequenceRows {
  Matrix<const Stored> values;
  const int32_t* pages;
  int64_t page_tokens;

  const Stored* operator[](int64_t position) const {
    return values[pages[position / page_tokens] + position % page_tokens];
  }
};

// Fills `best` with the `budget` groups of the highest scores, ascending. `key_of(group)` gives its index key.
template <typename Stored, typename KeyOf>
static void select_groups(Operand queries, int64_t heads, int64_t size, int64_t groups, KeyOf key_of, int64_t budget,
                          int32_t* best) {
  // A score is never negative, so its bits are in its order. Below them, an earlier group has the higher number.
  uint64_t* const ranks = workspace<uint64_t>(1, groups).data;
  const Matrix<float> products = workspace<float>(heads, kChunkKeys);
  for (int64_t first = 0; first < groups; first += kChunkKeys) {
    Chunk<Stored> keys;
    keys.count = std::min(kChunkKeys, groups - first), keys.value_size = size, keys.to_value = 0;
    for (int64_t n = 0; n < keys.count; ++n) keys.rows[n] = key_of(first + n);
    multiply_transposed(queries, keys.values(), heads, keys.count, size, products);
    for (int64_t n = 0; n < keys.count; ++n) {
      float score = 0;
      for (int64_t head = 0; head < heads; ++head) score += std::max(0.f, products[head][n]);  // A NaN adds nothing.
      ranks[first + n] = uint64_t{load<uint32_t>(&score)} << 32 | ~uint32_t(first + n);
    }
  }
  std::nth_element(ranks, ranks + budget, ranks + groups, std::greater());
  std::transform(ranks, ranks + budget, best, [](uint64_t rank) { return ~uint32_t(rank); });
  std::sort(best, best + budget);
}

template <typename Stored>
static ffi::Error indexed_attention(ffi::ThreadPool pool, float scale, int64_t kv_heads, int64_t group, int64_t budget,
                                    int64_t page_tokens, Values q, Values index, Indices owners, Indices positions,
                                    ffi::AnyBuffer cache, Indices pages, ffi::Result<Values> out) {
  const int64_t tokens = q.dimensions()[0], sharers = q.dimensions()[1] / kv_heads, head_size = q.dimensions()[2];
  const int64_t index_heads = index.dimensions()[1], to_value = kv_heads * head_size;
  const Matrix<const Stored> values{static_cast<const Stored*>(cache.untyped_data()), cache.dimensions()[1]};
  const auto length_of = [&](int64_t token) -> int64_t { return positions.typed_data()[token] + 1; };
  const auto rows_of = [&](int64_t token) {
    return SequenceRows<Stored>{values, as_rows(pages)[owners.typed_data()[token]], page_tokens};
  };

  std::vector<int32_t> best(tokens * budget);
  parallel_for(pool, tokens, [&](int64_t token) {
    const int64_t whole = length_of(token) / group;
    if (whole <= budget) return std::iota(&best[token * budget], &best[token * budget] + whole, 0);
    const auto key_of = [&, rows = rows_of(token)](int64_t own) { return rows[(own + 1) * group - 1] + 2 * to_value; };
    select_groups<Stored>(as_rows(index).from(token * index_heads), index_heads, index.dimensions()[2], whole, key_of,
                          budget, &best[token * budget]);
  });

  parallel_for(pool, tokens * kv_heads, [&](int64_t task) {
    const int64_t token = task % tokens, head = task / tokens, first_row = (token * kv_heads + head) * sharers;
    const int64_t length = length_of(token), chosen = std::min(length / group, budget) * group;
    const int64_t keys = chosen + length % group;
    const SequenceRows<Stored> rows = rows_of(token);
    Attending attending(sharers, head_size, head_size, scale);
    for (int64_t row = 0; row < sharers; ++row) attending.start(row, as_rows(q)[first_row + row]);
    for (int64_t first = 0; first < keys; first += kChunkKeys) {
      Chunk<Stored> own;
      own.count = std::min(kChunkKeys, divide_up(keys - first, 2) * 2);
      own.head_size = own.value_size = head_size, own.to_value = to_value;
      for (int64_t n = 0; n < own.count; ++n) {
        const int64_t key = std::min(first + n, keys - 1);
        const int64_t start = key < chosen ? best[token * budget + key / group] : length / group;
        own.rows[n] = rows[start * group + key % group] + head * head_size;
      }
      attending.add(own, [&](int64_t) { return std::pair(0, keys - first); });
    }
    for (int64_t row = 0; row < sharers; ++row) attending.finish(row, as_rows(*out)[first_row + row]);
  });
  return ffi::Error::Success();
}

static auto bind_indexed() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<float>("scale").Attr<int64_t>("kv_heads").Attr<int64_t>("group")
      .Attr<int64_t>("budget").Attr<int64_t>("page_tokens").Arg<Values>().Arg<Values>().Arg<Indices>().Arg<Indices>()
      .Arg<ffi::AnyBuffer>().Arg<Indices>().Ret<Values>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_indexed_attention, indexed_attention<Bf16>, bind_indexed());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_fp8_indexed_attention, indexed_attention<uint8_t>, bind_indexed());

}  // namespace pagedmoe
