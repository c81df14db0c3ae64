// A task first selects the groups of a few queries of one sequence. Then a task is one key/value head of one query.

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

constexpr int64_t kSharingQueries = 16;  // Of one reading of the index keys.

// The `budget` groups with the highest scores, among those that it has been offered.
class Winners {
 public:
  explicit Winners(int64_t budget) : budget_(budget) {}

  // A score is never negative, so its bits are in its order. Below them, an earlier group has the higher number.
  void offer(float score, int64_t group) {
    const uint64_t rank = uint64_t{load<uint32_t>(&score)} << 32 | ~uint32_t(group);
    if (rank < lowest_) return;
    ranks_.push_back(rank);
    if (int64_t(ranks_.size()) == 2 * budget_) drop_losers();
  }

  // Ascending.
  void write(int32_t* groups) {
    if (int64_t(ranks_.size()) > budget_) drop_losers();
    std::sort(groups, std::transform(ranks_.begin(), ranks_.end(), groups, [](uint32_t low) { return ~low; }));
  }

 private:
  void drop_losers() {
    std::nth_element(ranks_.begin(), ranks_.begin() + budget_ - 1, ranks_.end(), std::greater());
    ranks_.resize(budget_), lowest_ = ranks_.back();
  }

  int64_t budget_;
  uint64_t lowest_ = 0;
  std::vector<uint64_t> ranks_;
};

// Of so many groups from the `first` on, given each head's `products` in the order of `multiply_add`.
static void offer_scores(Matrix<float> products, int64_t heads, int64_t first, int64_t count, Winners& winners) {
  for (int64_t n = 0; n < count; n += kStep) {
    Floats scores[2] = {};
    for (int64_t head = 0; head < heads; ++head) {
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const Floats own = load<Floats>(products[head] + n + odd * kLanes);
        scores[odd] += own > 0.f ? own : Floats{};  // A NaN adds nothing.
      }
    }
    for (int i = 0; i < std::min<int64_t>(kStep, count - n); ++i) winners.offer(scores[i % 2][i / 2], first + n + i);
  }
}

// Fills a row of `best` for each query, which has so many whole `groups`. `key_of(group)` gives an index key.
template <typename Stored, typename KeyOf>
static void select_groups(Operand queries, int64_t heads, int64_t size, const std::vector<int64_t>& groups,
                          KeyOf key_of, Matrix<int32_t> best) {
  const int64_t count = groups.size(), budget = best.stride, most = *std::max_element(groups.begin(), groups.end());
  if (most <= budget) {
    for (int64_t query = 0; query < count; ++query) std::iota(best[query], best[query] + groups[query], 0);
    return;
  }
  std::vector<Winners> winners(count, Winners(budget));
  for (int64_t first = 0; first < most; first += kChunkKeys) {
    Chunk<Stored> keys;
    keys.count = std::min(kChunkKeys, most - first), keys.head_size = size;
    for (int64_t n = 0; n < keys.count; ++n) {
      keys.rows[n] = key_of(first + n);  // They lie too far apart for the CPU to foresee.
      for (int64_t d = 0; d < size; d += 64 / sizeof(Stored)) __builtin_prefetch(keys.rows[n] + d, 0, 2);
    }
    const Matrix<float> products = scratch<float>(count * heads, kChunkKeys);
    multiply_add(queries, keys.transposed_keys(), count * heads, divide_up(keys.count, kStep) * kStep, size, products);
    for (int64_t query = 0; query < count; ++query) {
      const int64_t end = std::min(keys.count, groups[query] - first);
      offer_scores(products.from(query * heads), heads, first, end, winners[query]);
    }
  }
  for (int64_t query = 0; query < count; ++query) winners[query].write(best[query]);
}

// The first token of each task that selects, and then the count of tokens.
static std::vector<int64_t> sharing_starts(const int32_t* owners, int64_t tokens) {
  std::vector<int64_t> starts = {0};
  for (int64_t token = 1; token <= tokens; ++token) {
    if (token == tokens || owners[token] != owners[token - 1] || token - starts.back() == kSharingQueries) {
      starts.push_back(token);
    }
  }
  return starts;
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
  const std::vector<int64_t> starts = sharing_starts(owners.typed_data(), tokens);
  parallel_for(pool, starts.size() - 1, [&](int64_t task) {
    const int64_t first = starts[task];
    std::vector<int64_t> whole;
    for (int64_t token = first; token < starts[task + 1]; ++token) whole.push_back(length_of(token) / group);
    const auto key_of = [&, rows = rows_of(first)](int64_t own) { return rows[(own + 1) * group - 1] + 2 * to_value; };
    select_groups<Stored>(as_rows(index).from(first * index_heads), index_heads, index.dimensions()[2], whole, key_of,
                          {&best[first * budget], budget});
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
