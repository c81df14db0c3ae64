// A task is one key/value head of a tile of one sequence's queries. It takes keys in chunks, with an online softmax.

#include "../native/attention.h"

namespace pagedmoe {

constexpr int64_t kTileRows = 60;

struct QueryTile {
  int64_t sequence, first_token, first_position, tokens;
};

// `scale` is positive, and `window` is 0 for none. The last argument, if there is one, has the sinks.
template <typename Stored>
static ffi::Error paged_attention(ffi::ThreadPool pool, float scale, int64_t window, Values q, ffi::AnyBuffer cache,
                                  Indices layer, Indices query_starts, Indices kv_lengths, Indices page_table,
                                  ffi::RemainingArgs rest, ffi::Result<Values> out) {
  const float* const sinks = rest.empty() ? nullptr : rest.get<ffi::Buffer<ffi::F32>>(0)->typed_data();
  const int64_t heads = q.dimensions()[1], head_size = q.dimensions()[2], page = cache.dimensions()[3];
  const int64_t kv_heads = cache.dimensions()[4] / head_size, group = heads / kv_heads, chunk = kChunkKeys;
  const int64_t sequences = kv_lengths.element_count(), tile_tokens = std::max<int64_t>(kTileRows / group, 1);
  const int32_t* starts = query_starts.typed_data();
  const int64_t width = cache.dimensions()[4], page_rows = cache.dimensions()[2] * page, value_size = out->dimensions()[2];
  const int64_t first_page = *layer.typed_data() * cache.dimensions()[1];
  const Stored* const pages = static_cast<const Stored*>(cache.untyped_data()) + first_page * page_rows * width;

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
    Attending attending(rows, head_size, value_size, scale);
    for (int64_t row = 0; row < rows; ++row) {
      attending.start(row, as_rows(q)[place(row)], sinks ? sinks + place(row) % heads : nullptr);
    }
    const int64_t end = divide_up(tile.first_position + tile.tokens, page) * page;
    for (int64_t first = first_key(tile.first_position) / page * page; first < end; first += chunk) {
      Chunk<Stored> own;
      own.count = std::min(chunk, end - first), own.head_size = head_size, own.value_size = value_size;
      own.to_value = (page_rows - page) * width;
      for (int64_t n = 0; n < own.count; n += page) {
        const Stored* const keys = pages + as_rows(page_table)[tile.sequence][(first + n) / page] * page_rows * width;
        for (int64_t i = 0; i < page; ++i) own.rows[n + i] = keys + i * width + head * head_size;
      }
      attending.add(own, [&](int64_t row) {
        const int64_t position = tile.first_position + row / group;
        return std::pair(first_key(position) - first, position + 1 - first);
      });
    }
    for (int64_t row = 0; row < rows; ++row) attending.finish(row, as_rows(*out)[place(row)]);
  });
  return ffi::Error::Success();
}

static auto bind_attention() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<float>("scale").Attr<int64_t>("window").Arg<Values>()
      .Arg<ffi::AnyBuffer>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>().RemainingArgs().Ret<Values>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_paged_attention, paged_attention<Bf16>, bind_attention());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_fp8_paged_attention, paged_attention<uint8_t>, bind_attention());

}  // namespace pagedmoe
