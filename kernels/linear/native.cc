#include "../native/calls.h"

namespace pagedmoe {

// Calls `task(first row, rows, first column, columns)` over a result, with `depth` to contract for each element.
template <typename Task>
static void across_result(ffi::ThreadPool& pool, int64_t rows, int64_t columns, int64_t depth, int64_t least_columns,
                          const Task& task) {
  const int64_t bands = divide_up(rows, cached_rows(depth)), height = divide_up(rows, bands + !bands);
  const int64_t piece = piece_size(columns, divide_up(4 * pool.num_threads() + 1, bands + !bands), least_columns, 1024);
  const int64_t pieces = divide_up(columns, piece);
  parallel_for(pool, bands * pieces, [&](int64_t i) {
    const int64_t row = i / pieces * height, column = i % pieces * piece;
    task(row, std::min(height, rows - row), column, std::min(piece, columns - column));
  });
}

// Calls `compute` with the count of rows before those that repeat the one above them to the end, as the padding of a
// step does, and then repeats the last of its results.
template <typename Compute>
static ffi::Error on_distinct_rows(const Values& x, Matrix<float> out, const Compute& compute) {
  const Operand rows = as_rows(x);
  int64_t distinct = x.dimensions()[0];
  while (distinct > 1 && std::equal(rows[distinct - 1], rows[distinct], rows[distinct - 2])) --distinct;
  compute(distinct);
  for (int64_t row = distinct; row < x.dimensions()[0]; ++row) std::copy_n(out[row - 1], out.stride, out[row]);
  return ffi::Error::Success();
}

static ffi::Error linear(ffi::ThreadPool pool, Values x, Values stack, Indices index, ffi::ResultBuffer<ffi::F32> out) {
  const int64_t outputs = out->dimensions()[1], inputs = x.dimensions()[1];
  const Operand w = as_rows(stack).from(*index.typed_data() * outputs);
  return on_distinct_rows(x, as_rows(*out), [&](int64_t count) {
    across_result(pool, count, outputs, inputs, 32, [&](int64_t row, int64_t rows, int64_t at, int64_t columns) {
      multiply_transposed(as_rows(x).from(row), w.from(at), rows, columns, inputs, as_rows(*out).from(row, at));
    });
  });
}

static ffi::Error linear_backward(ffi::ThreadPool pool, Values d_out, Values stack, Indices index, ffi::Result<Values> d_x) {
  const int64_t outputs = d_out.dimensions()[1], inputs = d_x->dimensions()[1], even = outputs / 2 * 2;
  const Operand w = as_rows(stack).from(*index.typed_data() * outputs);
  across_result(pool, d_out.dimensions()[0], inputs, 1024, 256, [&](int64_t row, int64_t rows, int64_t at, int64_t columns) {
    Matrix<float> sums = scratch<float>(rows, columns);
    multiply_add(as_rows(d_out).from(row), w.from(0, at), rows, columns, even, sums);
    if (even < outputs) {  // The last weights pair with themselves, and the last cotangent with a zero.
      Matrix<Bf16> last = scratch<Bf16>(rows, 2);
      for (int64_t m = 0; m < rows; ++m) last[m][0] = as_rows(d_out)[row + m][even];
      multiply_add(last, Operand{w[even] + at, 0}, rows, columns, 2, sums);
    }
    for (int64_t m = 0; m < rows; ++m) write_sums(sums[m], columns, as_rows(*d_x)[row + m] + at);
  });
  return ffi::Error::Success();
}

// A head's part of the matrix begins at its output `first`.
static ffi::Error linear_by_head(ffi::ThreadPool pool, int64_t first, bool back, Values x, Values stack, Indices index,
                                 ffi::ResultBuffer<ffi::F32> out) {
  const int64_t tokens = x.dimensions()[0], heads = x.dimensions()[1], outputs = stack.dimensions()[1];
  const int64_t depth = x.dimensions()[2], columns = out->dimensions()[2];
  const int64_t height = cached_rows(depth + 2 * columns), bands = divide_up(tokens, height);
  parallel_for(pool, heads * bands, [&](int64_t task) {
    const int64_t head = task / bands, token = task % bands * height, rows = std::min(height, tokens - token);
    const Operand own = head_of(x, head, token);
    const Operand w = as_rows(stack).from(*index.typed_data() * outputs + head * (outputs / heads) + first);
    const Matrix<float> result = head_of(*out, head, token);
    if (!back) return multiply_transposed(own, w, rows, columns, depth, result);
    const Matrix<float> sums = scratch<float>(rows, columns);
    multiply_add(own, w, rows, columns, depth, sums);
    for (int64_t m = 0; m < rows; ++m) order_sums(sums[m], columns, result[m]);
  });
  return ffi::Error::Success();
}

using CodedStack = ffi::Buffer<ffi::U32>;

static CodedMatrix coded_matrix(Layouts layouts, const CodedStack& stack, const Indices& index, const Indices& choice) {
  return {as_rows(stack)[*index.typed_data() * stack.dimensions()[1]], layout_at(layouts, *choice.typed_data())};
}

static ffi::Error coded_linear(ffi::ThreadPool pool, Layouts layouts, Values x, CodedStack stack, Indices index,
                               Indices choice, ffi::ResultBuffer<ffi::F32> out) {
  const CodedMatrix w = coded_matrix(layouts, stack, index, choice);
  const int64_t outputs = w.layout->outputs, inputs = w.layout->inputs;
  return on_distinct_rows(x, as_rows(*out), [&](int64_t count) {
    const Rows own = with_rounded(pool, as_rows(x), count, *w.layout);
    across_result(pool, count, outputs, inputs, 32, [&](int64_t row, int64_t rows, int64_t at, int64_t columns) {
      forward(own.from(row), w, rows, at, columns, as_rows(*out).from(row, at));
    });
  });
}

static ffi::Error coded_linear_backward(ffi::ThreadPool pool, Layouts layouts, Values d_out, CodedStack stack,
                                        Indices index, Indices choice, ffi::Result<Values> d_x) {
  const CodedMatrix w = coded_matrix(layouts, stack, index, choice);
  const int64_t tokens = d_out.dimensions()[0], inputs = w.layout->inputs;
  across_result(pool, tokens, inputs, 1024, 64, [&](int64_t row, int64_t rows, int64_t at, int64_t columns) {
    const Matrix<float> sums = scratch<float>(rows, columns);
    backward(as_rows(d_out).from(row), w, rows, at, columns, sums);
    for (int64_t m = 0; m < rows; ++m) narrow_row(sums[m], columns, as_rows(*d_x)[row + m] + at);
  });
  return ffi::Error::Success();
}

static auto bind_coded() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<Layouts>("layouts").Arg<Values>().Arg<CodedStack>()
      .Arg<Indices>().Arg<Indices>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_coded_linear, coded_linear, bind_coded().Ret<ffi::Buffer<ffi::F32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pagedmoe_coded_linear_backward, coded_linear_backward, bind_coded().Ret<Values>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagedmoe_linear, linear,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Values>().Arg<Values>().Arg<Indices>().Ret<ffi::Buffer<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagedmoe_linear_backward, linear_backward,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Values>().Arg<Values>().Arg<Indices>().Ret<Values>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pagedmoe_linear_by_head, linear_by_head,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int64_t>("first").Attr<bool>("back").Arg<Values>().Arg<Values>()
        .Arg<Indices>().Ret<ffi::Buffer<ffi::F32>>());

}  // namespace pagedmoe
