// The sweeps of sweeps.py. A task takes one head's strips over a few tokens at a time, so both stay in the caches.
#include "../native/calls.h"
#include "../native/strips.h"

namespace pagedmoe {
namespace {

// Some tokens of one head.
struct SweepPart {
  int64_t heads, head, first, count;

  Matrix<float> of(const FloatBuffer& buffer) const {
    const auto shape = buffer.dimensions();
    const int64_t size = shape.size() == 3 ? shape[2] : 1;
    return Matrix<float>{buffer.typed_data(), shape[1] * size}.from(first, head * shape[1] / heads * size);
  }

  // A head's rows in a buffer are a power of two apart, and would evict each other.
  template <int kOperand>
  Matrix<float> copy_of(const FloatBuffer& buffer) const {
    const int64_t size = buffer.dimensions()[2];
    const Matrix<float> copy = workspace<float, SweepPart[kOperand + 1]>(count, size), source = of(buffer);
    for (int64_t t = 0; t < count; ++t) std::copy_n(source[t], size, copy[t]);
    return copy;
  }
};

// Calls `take(part, tokens, column, strip)` for each strip, in the order of the tokens or against it.
template <typename Take>
ffi::Error each_strip(ffi::ThreadPool& pool, const FloatBuffer& probe, const FloatBuffer& key, const FloatBuffer& query,
                      const FloatBuffer& decay, int64_t columns, bool backwards, const Take& take) {
  const int64_t length = decay.dimensions()[0], heads = decay.dimensions()[1], rows = key.dimensions()[2];
  parallel_for(pool, heads, [&](int64_t head) {
    const WithoutSubnormals faster;
    float* const state = scratch<float, SweepPart>(1, rows * columns).data;
    for (int64_t done = 0; done < length; done += kStripTokens) {
      const int64_t count = std::min(length - done, kStripTokens);
      const SweepPart part{heads, head, backwards ? length - done - count : done, count};
      float decays[kStripTokens];
      for (int64_t t = 0; t < count; ++t) decays[t] = *part.of(decay)[t];
      const StripTokens tokens{count, rows, part.copy_of<0>(probe), part.copy_of<1>(key), part.copy_of<2>(query), decays};
      for (int64_t column = 0; column < columns; column += kStateStrip) take(part, tokens, column, state + column * rows);
    }
  });
  return ffi::Error::Success();
}

// Gives what a token writes to a strip's `at`th column and those beside it, and records what it saw there.
auto writer(const SweepPart& part, int64_t column, const FloatBuffer& value, const FloatBuffer& feedback,
            const FloatBuffer& seen) {
  return [values = part.of(value).from(0, column), feedbacks = part.of(feedback),
          record = part.of(seen).from(0, column)](int64_t t, int at, Floats own) INLINE_LAMBDA {
    store(record[t] + at, own);
    return load<Floats>(values[t] + at) - *feedbacks[t] * own;
  };
}

// Each pass finishes one token, then adds the one before it and reads with that one's probe.
template <typename Written>
void return_strip(const StripTokens& tokens, Matrix<float> d_out, float* strip, const Written& written) {
  Floats writes[kStripVectors] = {};
  for (int64_t t = tokens.count; t >= 0; --t) {
    const int64_t own = std::min(t, tokens.count - 1), before = std::max<int64_t>(t - 1, 0);
    const float *const key = tokens.key[own], *const query = tokens.query[before], *const probe = tokens.probe[before];
    const Floats decay = (t == own ? tokens.decays[t] : 1.f) - Floats{};
    Floats slopes[kStripVectors], seen[kStripVectors] = {};
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      slopes[v] = t ? load<Floats>(d_out[before] + v * kLanes) : Floats{};
      writes[v] *= decay;
    }
    for (int64_t i = 0; i < tokens.rows; ++i) {
      Floats state[kStripVectors];
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        float* const at = strip + i * kStateStrip + v * kLanes;
        state[v] = load<Floats>(at) * decay + writes[v] * key[i] + slopes[v] * query[i];
        store(at, state[v]);
        accumulate(seen[v], state[v], probe[i] - Floats{});
      }
    }
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      if (t) writes[v] = written(before, v * kLanes, seen[v]);
    }
  }
}

ffi::Error sweep_onward(ffi::ThreadPool pool, FloatBuffer probe, FloatBuffer key, FloatBuffer query, FloatBuffer value,
                        FloatBuffer decay, FloatBuffer feedback, ffi::Result<FloatBuffer> seen,
                        ffi::Result<FloatBuffer> result) {
  const auto take = [&](const SweepPart& part, const StripTokens& tokens, int64_t column, float* strip) {
    const Matrix<float> out = part.of(*result).from(0, column);
    advance_strip(tokens, strip, strip, writer(part, column, value, feedback, *seen),
                  [&](int64_t t, int at, Floats own) INLINE_LAMBDA { store(out[t] + at, own); });
  };
  return each_strip(pool, probe, key, query, decay, value.dimensions()[2], false, take);
}

ffi::Error sweep_back(ffi::ThreadPool pool, FloatBuffer probe, FloatBuffer key, FloatBuffer query, FloatBuffer value,
                      FloatBuffer decay, FloatBuffer feedback, FloatBuffer d_out, ffi::Result<FloatBuffer> seen) {
  const auto take = [&](const SweepPart& part, const StripTokens& tokens, int64_t column, float* strip) {
    return_strip(tokens, part.of(d_out).from(0, column), strip, writer(part, column, value, feedback, *seen));
  };
  return each_strip(pool, probe, key, query, decay, value.dimensions()[2], true, take);
}

auto bind_sweep() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>()
      .Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_sweep_onward, sweep_onward, bind_sweep().Ret<FloatBuffer>().Ret<FloatBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_sweep_back, sweep_back, bind_sweep().Arg<FloatBuffer>().Ret<FloatBuffer>());

}  // namespace pagedmoe
