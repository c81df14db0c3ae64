// The delta rule, a token after another. A block holds each head as strips.
#include "../native/calls.h"
#include "../native/strips.h"

namespace pagedmoe {
namespace {

// The SiLU of the convolution of `width` channels. `earlier` has those before the first token, and is null for zeros.
// `later` gets the last ones, and may be the same memory.
void convolve(Operand channels, int64_t count, Matrix<float> weights, int64_t taps, int64_t width, const float* earlier,
              float* later, Matrix<float> out) {
  for (int64_t c = 0; c < width; c += kLanes) {
    const auto at = [&](int64_t t) INLINE_LAMBDA {
      if (t >= 0) return widen(channels[t] + c);
      return earlier ? load<Floats>(earlier + (t + taps - 1) * weights.stride + c) : Floats{};
    };
    for (int64_t t = 0; t < count; ++t) {
      Floats sum = {};
      for (int64_t tap = 0; tap < taps; ++tap) accumulate(sum, at(t + tap + 1 - taps), load<Floats>(weights[tap] + c));
      store(out[t] + c, sum / (1.f + exponential(-sum)));
    }
    for (int64_t row = 0; row < taps - 1; ++row) store(later + row * weights.stride + c, at(count + row + 1 - taps));
  }
}

void set_length(float* values, int64_t size, float length, float epsilon) {
  Floats squares = {};
  for (int64_t i = 0; i < size; i += kLanes) accumulate(squares, load<Floats>(values + i), load<Floats>(values + i));
  sum_lanes<1>(&squares);
  const float scale = length / std::sqrt(squares[0] + epsilon);
  for (int64_t i = 0; i < size; i += kLanes) store(values + i, load<Floats>(values + i) * scale);
}

ffi::Error delta_rule(ffi::ThreadPool pool, int64_t key_size, float epsilon, Values channels, FloatBuffer weights,
                      FloatBuffer log_decay, FloatBuffer strength, Indices layer, Indices query_starts, Indices lengths,
                      Indices table, FloatBuffer, ffi::Result<FloatBuffer> cache, ffi::Result<Values> result) {
  const auto shape = cache->dimensions();
  const int64_t value_heads = result->dimensions()[1], value_size = shape[4], taps = weights.dimensions()[0];
  const int64_t keys = (channels.dimensions()[1] - value_heads * value_size) / 2, key_heads = keys / key_size;
  const int64_t group = value_heads / key_heads, head_values = key_size * value_size, block_values = shape[3] * shape[4];
  const int32_t* const starts = query_starts.typed_data();
  const int64_t sequences = lengths.element_count();
  const Matrix<Bf16> out{result->typed_data(), value_heads * value_size};
  const Matrix<float> blocks{cache->typed_data() + *layer.typed_data() * shape[1] * block_values, block_values};
  std::fill(out[starts[sequences]], out[result->dimensions()[0]], 0);

  // Takes a key head and its value heads from the block `source`, or from nothing, to `target`.
  const auto advance = [&](int64_t head, int64_t first, int64_t count, const float* source, float* target) {
    const Matrix<float> q = workspace<float, StripTokens>(count, 2 * key_size + group * value_size);
    const Matrix<float> k = q.from(0, key_size), v = k.from(0, key_size);
    const auto make = [&](int64_t channel, int64_t width, Matrix<float> own) {
      const int64_t past = value_heads * head_values + channel;
      convolve(as_rows(channels).from(first, channel), count, as_rows(weights).from(0, channel), taps, width,
               source ? source + past : nullptr, target + past, own);
    };
    make(head * key_size, key_size, q), make(keys + head * key_size, key_size, k);
    make(2 * keys + head * group * value_size, group * value_size, v);
    for (int64_t t = 0; t < count; ++t) {
      set_length(q[t], key_size, 1 / std::sqrt(float(key_size)), epsilon), set_length(k[t], key_size, 1, epsilon);
    }
    if (!source) std::fill_n(target + head * group * head_values, group * head_values, 0.f), source = target;
    for (int64_t own = head * group; own < (head + 1) * group; ++own) {
      const Matrix<float> strengths = as_rows(strength).from(first, own);
      float decays[kStripTokens];
      for (int64_t t = 0; t < count; ++t) decays[t] = std::exp(as_rows(log_decay)[first + t][own]);
      for (int64_t column = 0; column < value_size; column += kStateStrip) {
        const int64_t strip = own * head_values + column * key_size;
        const Matrix<float> values = v.from(0, own % group * value_size + column);
        const Matrix<Bf16> outputs = out.from(first, own * value_size + column);
        advance_strip(
            {count, key_size, k, k, q, decays}, source + strip, target + strip,
            [&](int64_t t, int at, Floats seen) INLINE_LAMBDA { return (load<Floats>(values[t] + at) - seen) * *strengths[t]; },
            [&](int64_t t, int at, Floats result) INLINE_LAMBDA { narrow(outputs[t] + at, result); });
      }
    }
  };
  parallel_for(pool, sequences * key_heads, [&](int64_t task) {
    const WithoutSubnormals faster;
    const int64_t sequence = task / key_heads, end = starts[sequence + 1];
    const int64_t origin = end - lengths.typed_data()[sequence];  // Where position 0 would be among the step's tokens.
    const int32_t* pair = as_rows(table)[sequence] + 1;
    const float* source = starts[sequence] > origin ? blocks[pair[-1]] : nullptr;
    for (int64_t token = starts[sequence], count; token < end; token += count) {
      count = std::min(origin + pair[0] - token, kStripTokens);
      advance(task % key_heads, token, count, source, blocks[pair[1]]);
      source = blocks[pair[1]];
      if (token + count == origin + pair[0]) pair += 2;
    }
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagedmoe_delta_rule, delta_rule,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int64_t>("key_size").Attr<float>("epsilon").Arg<Values>()
        .Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<Indices>().Arg<Indices>().Arg<Indices>()
        .Arg<Indices>().Arg<FloatBuffer>().Ret<FloatBuffer>().Ret<Values>());

}  // namespace pagedmoe
