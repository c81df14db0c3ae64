#include "../native/calls.h"

namespace pagedmoe {

static ffi::Error miss_copy(ffi::ThreadPool pool, Values experts, Indices sources, Indices targets, Indices size,
                            Values /* aliases slots */, ffi::Result<Values> slots) {
  constexpr int64_t kPiece = 128 << 10;
  const int64_t length = experts.element_count() / experts.dimensions()[0], pieces = divide_up(length, kPiece);
  parallel_for(pool, *size.typed_data() * pieces, [&](int64_t i) {
    const int64_t item = i / pieces, at = i % pieces * kPiece;
    std::copy_n(experts.typed_data() + sources.typed_data()[item] * length + at, std::min(kPiece, length - at),
                slots->typed_data() + targets.typed_data()[item] * length + at);
  });
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_miss_copy, miss_copy,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
                                  .Arg<Values>().Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Values>()
                                  .Ret<Values>());

}  // namespace pagedmoe
