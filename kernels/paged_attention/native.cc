// A task is one key/value head of a tile of one sequence's queries. It takes keys in chunks, with an online softmax.

#include <cmath>

#include "../native/calls.h"

namespace pagedmoe {

constexpr int64_t kTileRows = 48, kChunkPages = 16;

struct QueryTile {
  int64_t sequence, first_token, first_position, tokens;
};

// Folds one row's `scores`, of which it sees `begin` to `end`, into its running `peak`, `total` and `sums`.
static INLINE void add_scores(float* scores, int64_t keys, int64_t begin, int64_t end, float scale, float& peak,
                              float& total, float* sums, int64_t head_size, Bf16* weights) {
  std::fill(scores, scores + std::clamp<int64_t>(begin, 0, keys), -INFINITY);
  std::fill(scores + std::clamp<int64_t>(end, 0, keys), scores + keys, -INFINITY);
  Floats highest = Floats{} + peak, added = {};
  for (int64_t n = 0; n < keys; n += kLanes) {
    Floats next = load<Floats>(scores + n);
    highest = next > highest ? next : highest;
  }
  const float before = peak;
  for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, highest[lane]);
  for (int64_t n = 0; n < keys; n += kLanes) {
    Floats weight = (Floats)rounded(exponential((load<Floats>(scores + n) - peak) * scale));
    added += weight;
    narrow(weights + n, weight);
  }
  const Floats decay = exponential(Floats{} + (before - peak) * scale);
  for (int64_t n = 0; n < head_size; n += kLanes) store(sums + n, load<Floats>(sums + n) * decay);
  sum_lanes<1>(&added);
  total = total * decay[0] + added[0];
}

static INLINE Pairs as_bfloat16(const Bf16* stored) { return load<Pairs>(stored); }

static INLINE Pairs as_bfloat16(const uint8_t* stored) {
  const Pairs two = __builtin_convertvector(load<Halves>(stored), Pairs);
  return paired(Split{numbers<kE4M3>(two), numbers<kE4M3>(two >> 8)});
}

template <typename Stored>
static void copy_page(Matrix<const Stored> stored, int64_t rows, int64_t columns, Matrix<Bf16> out) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t n = 0; n < columns; n += kStep) store(out[row] + n, as_bfloat16(stored[row] + n));
  }
}

// `scale` is positive, and `window` is 0 for none.
static ffi::Error paged_attention(ffi::ThreadPool pool, float scale, int64_t window, Values q, ffi::AnyBuffer cache,
                                  Indices layer, Indices query_starts, Indices kv_lengths, Indices page_table,
                                  ffi::Result<Values> out) {
  const int64_t heads = q.dimensions()[1], head_size = q.dimensions()[2], page = cache.dimensions()[3];
  const int64_t kv_heads = cache.dimensions()[4] / head_size, group = heads / kv_heads, chunk = kChunkPages * page;
  const int64_t sequences = kv_lengths.element_count(), tile_tokens = std::max<int64_t>(kTileRows / group, 1);
  const int32_t* starts = query_starts.typed_data();
  const int64_t width = cache.dimensions()[4], first_page = *layer.typed_data() * cache.dimensions()[1];

  std::vector<QueryTile> tiles;
  for (int64_t r = 0; r < sequences; ++r) {
    for (int64_t token = starts[r]; token < starts[r + 1]; token += tile_tokens) {
      int64_t left = starts[r + 1] - token;
      tiles.push_back({r, token, kv_lengths.typed_data()[r] - left, std::min(left, tile_tokens)});
    }
  }
  std::fill(as_rows(*out)[starts[sequences] * heads], out->typed_data() + out->element_count(), 0);

  parallel_for(pool, tiles.size() * kv_heads, [&](int64_t task) {
    const QueryTile& tile = tiles[task % tiles.size()];
    const int64_t head = task / tiles.size(), rows = tile.tokens * group;
    auto place = [&](int64_t row) { return (tile.first_token + row / group) * heads + head * group + row % group; };
    auto first_key = [&](int64_t position) { return window ? std::max<int64_t>(position - window + 1, 0) : 0; };
    // The keys or the values of a chunk, side by side. All their loads are then in flight at once.
    auto gathered = [&](int64_t first, int64_t keys, int64_t part) -> Operand {
      const Matrix<Bf16> chunk = workspace<Bf16, QueryTile>(keys, head_size);
      for (int64_t n = 0; n < keys; n += page) {
        const int64_t own = first_page + as_rows(page_table)[tile.sequence][(first + n) / page];
        const int64_t at = (own * 2 + part) * page * width + head * head_size;
        const void* const stored = cache.untyped_data();
        if (cache.element_type() == ffi::U16) copy_page<Bf16>({static_cast<const Bf16*>(stored) + at, width}, page, head_size, chunk.from(n));
        else copy_page<uint8_t>({static_cast<const uint8_t*>(stored) + at, width}, page, head_size, chunk.from(n));
      }
      return chunk;
    };
    Matrix<Bf16> queries = workspace<Bf16>(rows, head_size + chunk), weights = queries.from(0, head_size);
    Matrix<float> sums = workspace<float>(rows, head_size + chunk + 16), scores = sums.from(0, head_size);
    Matrix<float> running = scores.from(0, chunk);  // Each row's peak and total.
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(as_rows(q)[place(row)], head_size, queries[row]);
      std::fill_n(sums[row], head_size, 0);
      running[row][0] = -1e30f, running[row][1] = 0;
    }
    const int64_t end = divide_up(tile.first_position + tile.tokens, page) * page;
    for (int64_t first = first_key(tile.first_position) / page * page; first < end; first += chunk) {
      const int64_t keys = std::min(chunk, end - first);
      multiply_transposed(queries, gathered(first, keys, 0), rows, keys, head_size, scores);
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t position = tile.first_position + row / group;
        add_scores(scores[row], keys, first_key(position) - first, position + 1 - first, scale, running[row][0],
                   running[row][1], sums[row], head_size, weights[row]);
      }
      multiply_add(weights, gathered(first, keys, 1), rows, head_size, keys, sums);
    }
    for (int64_t row = 0; row < rows; ++row) write_sums(sums[row], head_size, as_rows(*out)[place(row)], 1 / running[row][1]);
  });
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_paged_attention, paged_attention,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<float>("scale").Attr<int64_t>("window")
                                  .Arg<Values>().Arg<ffi::AnyBuffer>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>()
                                  .Ret<Values>());

}  // namespace pagedmoe
