// A task owns a tile of queries or of keys, and holds its scores against all that it sees. So no sum is shared.
#include <cmath>

#include "../native/calls.h"

namespace pagedmoe::flash {

constexpr int64_t kTile = 32;  // Tokens. It divides T.
using Figures = ffi::Buffer<ffi::F32>;  // [Q, T]

// Calls `task(head, its key/value head, first query, first key, keys)` for each tile of queries, the last first.
template <typename Task>
void across_queries(ffi::ThreadPool& pool, const Values& q, const Values& k, const Indices& first_keys,
                    const Task& task) {
  const int64_t tokens = q.dimensions()[0], heads = q.dimensions()[1];
  parallel_for(pool, tokens / kTile * heads, [&](int64_t i) {
    const int64_t query = tokens - (i / heads + 1) * kTile, key = first_keys.typed_data()[query] / kTile * kTile;
    task(i % heads, i % heads / (heads / k.dimensions()[1]), query, key, query + kTile - key);
  });
}

static ffi::Error forward(ffi::ThreadPool pool, float scale, Values q, Values k, Values v, Indices first_keys,
                          ffi::Result<Values> out, ffi::Result<Figures> log_sums) {
  const int64_t size = q.dimensions()[2];
  across_queries(pool, q, k, first_keys, [&](int64_t head, int64_t kv_head, int64_t query, int64_t key, int64_t keys) {
    Matrix<float> scores = scratch<float>(kTile, keys + size), sums = scores.from(0, keys);
    Matrix<Bf16> weights = scratch<Bf16>(kTile, keys);
    float totals[kTile] = {};
    multiply_transposed(head_of(q, head, query), head_of(k, kv_head, key), kTile, keys, size, scores);
    for (int32_t row = 0, token = query; row < kTile; ++row, ++token) {
      Floats peaks = Floats{} - INFINITY, total = {};
      for (int64_t n = 0; n < keys; n += kLanes) {
        const Ints at = counting_from(key + n), visible = (at >= first_keys.typed_data()[token]) & (at <= token);
        const Floats score = visible ? load<Floats>(scores[row] + n) * scale : Floats{} - INFINITY;
        store(scores[row] + n, score);
        peaks = score > peaks ? score : peaks;
      }
      float peak = peaks[0];
      for (int lane = 1; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
      for (int64_t n = 0; n < keys; n += kLanes) {
        const Floats weight = exponential(load<Floats>(scores[row] + n) - peak);
        narrow(weights[row] + n, weight);
        total += weight;
      }
      sum_lanes<1>(&total);
      totals[row] = total[0];
      as_rows(*log_sums)[head][token] = peak + std::log(total[0]);
    }
    multiply_add(weights, head_of(v, kv_head, key), kTile, size, keys, sums);
    for (int64_t row = 0; row < kTile; ++row) {
      write_sums(sums[row], size, head_of(*out, head, query)[row], 1 / totals[row]);
    }
  });
  return ffi::Error::Success();
}

// `means` holds each query's score cotangents, averaged under its softmax.
static ffi::Error backward(ffi::ThreadPool pool, float scale, Values q, Values k, Values v, Indices first_keys,
                           Values d_out, Figures log_sums, Figures means, ffi::Result<Values> d_q,
                           ffi::Result<Values> d_k, ffi::Result<Values> d_v) {
  const int64_t tokens = q.dimensions()[0], kv_heads = k.dimensions()[1], size = q.dimensions()[2];
  const int32_t* first = first_keys.typed_data();
  across_queries(pool, q, k, first_keys, [&](int64_t head, int64_t kv_head, int64_t query, int64_t key, int64_t keys) {
    Matrix<float> scores = scratch<float>(kTile, 2 * keys + size), pulled = scores.from(0, keys);
    Matrix<float> sums = pulled.from(0, keys);
    Matrix<Bf16> d_scores = scratch<Bf16>(kTile, keys);
    multiply_transposed(head_of(q, head, query), head_of(k, kv_head, key), kTile, keys, size, scores);
    multiply_transposed(head_of(d_out, head, query), head_of(v, kv_head, key), kTile, keys, size, pulled);
    for (int32_t row = 0, token = query; row < kTile; ++row, ++token) {
      for (int64_t n = 0; n < keys; n += kLanes) {
        const Ints at = counting_from(key + n);
        const Floats weight = exponential(load<Floats>(scores[row] + n) * scale - as_rows(log_sums)[head][token]);
        const Floats d_score = weight * (load<Floats>(pulled[row] + n) - as_rows(means)[head][token]);
        narrow(d_scores[row] + n, (at >= first[token]) & (at <= token) ? d_score : Floats{});
      }
    }
    multiply_add(d_scores, head_of(k, kv_head, key), kTile, size, keys, sums);
    for (int64_t row = 0; row < kTile; ++row) write_sums(sums[row], size, head_of(*d_q, head, query)[row], scale);
  });

  // Here rows are keys and columns are queries, which begin at the tile's own tokens.
  const int64_t group = q.dimensions()[1] / kv_heads;
  parallel_for(pool, tokens / kTile * kv_heads, [&](int64_t i) {
    const int64_t kv_head = i % kv_heads, key = i / kv_heads * kTile;
    const int64_t end = std::lower_bound(first, first + tokens, key + kTile) - first;
    const int64_t queries = divide_up(end - key, kTile) * kTile;
    Matrix<float> scores = scratch<float>(kTile, 2 * (queries + size)), pulled = scores.from(0, queries);
    Matrix<float> key_sums = pulled.from(0, queries), value_sums = key_sums.from(0, size);
    Matrix<Bf16> weights = scratch<Bf16>(kTile, 2 * queries), d_scores = weights.from(0, queries);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      multiply_transposed(head_of(k, kv_head, key), head_of(q, head, key), kTile, queries, size, scores);
      multiply_transposed(head_of(v, kv_head, key), head_of(d_out, head, key), kTile, queries, size, pulled);
      const float *log_sum = as_rows(log_sums)[head] + key, *mean = as_rows(means)[head] + key;
      for (int32_t row = 0, token = key; row < kTile; ++row, ++token) {
        for (int64_t n = 0; n < queries; n += kLanes) {
          const Ints visible = (load<Ints>(first + key + n) <= token) & (counting_from(key + n) >= token);
          const Floats score = load<Floats>(scores[row] + n) * scale - load<Floats>(log_sum + n);
          const Floats weight = visible ? exponential(score) : Floats{};
          narrow(weights[row] + n, weight);
          narrow(d_scores[row] + n, weight * (load<Floats>(pulled[row] + n) - load<Floats>(mean + n)));
        }
      }
      multiply_add(d_scores, head_of(q, head, key), kTile, size, queries, key_sums);
      multiply_add(weights, head_of(d_out, head, key), kTile, size, queries, value_sums);
    }
    for (int64_t row = 0; row < kTile; ++row) {
      write_sums(key_sums[row], size, head_of(*d_k, kv_head, key)[row], scale);
      write_sums(value_sums[row], size, head_of(*d_v, kv_head, key)[row]);
    }
  });
  return ffi::Error::Success();
}

static auto bind() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<float>("scale")
      .Arg<Values>().Arg<Values>().Arg<Values>().Arg<Indices>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_flash_forward, forward, bind().Ret<Values>().Ret<Figures>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_flash_backward, backward,
                              bind().Arg<Values>().Arg<Figures>().Arg<Figures>()
                                  .Ret<Values>().Ret<Values>().Ret<Values>());

}  // namespace pagedmoe::flash
