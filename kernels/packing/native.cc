#include "../native/calls.h"
#include "../native/packed.h"

namespace pagedmoe {

static ffi::Error unpack(ffi::ThreadPool pool, Values packed, Indices sources, Indices size, ffi::Result<Values> out) {
  const int64_t width = out->dimensions()[2], hidden = out->dimensions()[3], strips = width / kStrip;
  parallel_for(pool, *size.typed_data() * 3 * strips, [&](int64_t i) {
    const int64_t matrix = sources.typed_data()[i / strips / 3] * 3 + i / strips % 3;
    const PackedOperand words{as_rows(packed)[matrix * packed.dimensions()[2]], width, hidden};
    words.strip(i % strips * kStrip).write(0, hidden, as_rows(*out).from(i * kStrip));
  });
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagedmoe_unpack, unpack,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Values>().Arg<Indices>().Arg<Indices>().Ret<Values>());

}  // namespace pagedmoe
