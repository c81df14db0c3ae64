#include "../native/calls.h"

namespace pagedmoe {

static ffi::Error miss_copy(ffi::ThreadPool pool, ffi::AnyBuffer experts, Indices sources, Indices targets, Indices size,
                            ffi::AnyBuffer /* aliases slots */, ffi::Result<ffi::AnyBuffer> slots) {
  constexpr int64_t kPiece = 256 << 10;
  const int64_t length = experts.size_bytes() / experts.dimensions()[0], pieces = divide_up(length, kPiece);
  parallel_for(pool, *size.typed_data() * pieces, [&](int64_t i) {
    const int64_t item = i / pieces, at = i % pieces * kPiece;
    std::memcpy(static_cast<char*>(slots->untyped_data()) + targets.typed_data()[item] * length + at,
                static_cast<const char*>(experts.untyped_data()) + sources.typed_data()[item] * length + at,
                std::min(kPiece, length - at));
  });
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_miss_copy, miss_copy,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>());

}  // namespace pagedmoe
