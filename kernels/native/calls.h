// What every native kernel needs from XLA: its buffers and its threads.
#pragma once

#include "coded.h"
#include "crew.h"
#include "xla/ffi/api/ffi.h"

namespace pagedmoe {

namespace ffi = xla::ffi;

// Holds bfloat16, typed as uint16 so that XLA does not widen it around the call.
using Values = ffi::Buffer<ffi::U16>;
using FloatBuffer = ffi::Buffer<ffi::F32>;
using Indices = ffi::Buffer<ffi::S32>;
using Layouts = ffi::Span<const int32_t>;

inline const CodedLayout* layout_at(Layouts layouts, int64_t index) {
  return reinterpret_cast<const CodedLayout*>(layouts.begin()) + index;
}

// A buffer as rows of its last axis.
template <typename Buffer>
auto as_rows(const Buffer& buffer) {
  return Matrix<std::remove_pointer_t<decltype(buffer.typed_data())>>{buffer.typed_data(), buffer.dimensions().back()};
}

// One head's rows of a buffer [tokens, heads, size], from the token `first` on.
template <typename Buffer>
auto head_of(const Buffer& x, int64_t head, int64_t first) {
  auto rows = as_rows(x).from(head);
  rows.stride *= x.dimensions()[1];
  return rows.from(first);
}

// Runs `task(i)` for each i below `count`, on as many threads as XLA has.
template <typename Task>
void parallel_for(ffi::ThreadPool& pool, int64_t count, const Task& task) {
  Crew::of(pool.num_threads()).run(count, [](const void* own, int64_t i) { (*static_cast<const Task*>(own))(i); }, &task);
}

// The size of the pieces that cut an axis into at least `pieces`, where it is long enough.
inline int64_t piece_size(int64_t length, int64_t pieces, int64_t least, int64_t most) {
  return divide_up(std::clamp(divide_up(length, pieces), least, most), 32) * 32;
}

// `x` [rows, inputs], rounded once for all its products with such a matrix. It lasts until this thread's next call.
inline Rows with_rounded(ffi::ThreadPool& pool, Rows x, int64_t rows, const CodedLayout& layout) {
  constexpr int64_t kBand = 16;
  x.rounded = workspace<Rounded, Rows>(rows, layout.inputs / kUnit), x.words = wants_words(layout.codes);
  parallel_for(pool, divide_up(rows, kBand), [&](int64_t band) {
    for (int64_t m = band * kBand; m < std::min(rows, (band + 1) * kBand); ++m) {
      round_row(x.values[m], layout.inputs, x.words, x.rounded[m]);
    }
  });
  return x;
}

}  // namespace pagedmoe
