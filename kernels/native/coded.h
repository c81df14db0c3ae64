// The products with a coded matrix: forward, over its inputs, and backward, over its outputs.
#pragma once

#include "integers.h"

namespace pagedmoe {

// The left operand of a product.
struct Rows {
  Operand values;
  const int32_t* picks = nullptr;    // If given, row m is `picks[m]` of the other two.
  Matrix<Rounded> rounded = {0, 0};  // If given, `values` as the integer products read them...
  bool words = false;                // ...in words or in bytes.

  template <typename T>
  Rows(Matrix<T> values, const int32_t* picks = nullptr) : values(values), picks(picks) {}
  int64_t place(int64_t row) const { return picks ? picks[row] : row; }

  Rows from(int64_t row) const {
    Rows later = *this;
    if (picks) later.picks += row;
    else later.values = values.from(row), later.rounded = rounded.from(row);
    return later;
  }

  // It lasts until this thread's next call.
  Operand in_order(int64_t rows, int64_t depth) const {
    if (!picks) return values;
    const Matrix<Bf16> copy = workspace<Bf16, Rows>(rows, depth);
    for (int64_t m = 0; m < rows; ++m) std::copy_n(values[picks[m]], depth, copy[m]);
    return copy;
  }
};

struct CodedMatrix {
  const uint32_t* data;  // Its slot.
  const CodedLayout* layout;

  Panel panel(int64_t output) const {
    return {data + (layout->first_row + output / kPanel * layout->panel_rows) * kPanel, *layout};
  }

  // [inputs, outputs] from these places on, in whole panels. It lasts until this thread's next call.
  Operand decoded(int64_t input, int64_t inputs, int64_t output, int64_t outputs) const {
    const Matrix<Bf16> out = workspace<Bf16, CodedMatrix>(inputs, divide_up(outputs, kPanel) * kPanel);
    for (int64_t n = 0; n < outputs; n += kPanel) panel(output + n).decode(input, inputs, out.from(0, n));
    return out;
  }
};

inline void forward_in_floats(Operand x, CodedMatrix w, int64_t rows, int64_t first, int64_t columns, Matrix<float> out) {
  for (int64_t n = 0; n < columns; n += 256) {
    const int64_t width = std::min<int64_t>(columns - n, 256), padded = divide_up(width, kPanel) * kPanel;
    const Matrix<float> sums = scratch<float, CodedMatrix>(rows, padded);
    for (int64_t k = 0; k < w.layout->inputs; k += kDeepestBand) {
      const int64_t height = std::min<int64_t>(w.layout->inputs - k, kDeepestBand);
      multiply_add(x.from(0, k), w.decoded(k, height, first + n, width), rows, padded, height, sums);
    }
    for (int64_t m = 0; m < rows; ++m) order_sums(sums[m], width, out[m] + n);
  }
}

// out[rows, columns] = x @ the transpose of the outputs from `first` on, which is a multiple of kPanel.
inline void forward(Rows x, CodedMatrix w, int64_t rows, int64_t first, int64_t columns, Matrix<float> out) {
  const CodedLayout& layout = *w.layout;
  if (!rows) return;
  const IntegerTiles kernels(layout);
  if (!kernels.tall) return forward_in_floats(x.in_order(rows, layout.inputs), w, rows, first, columns, out);
  const bool many = rows >= 3 * kTallRows;
  const int64_t units = layout.inputs / kUnit, tiles = divide_up(rows, many ? kTallRows : kIntegerRows);
  if (!x.rounded.data || x.words != wants_words(layout.codes)) {
    x = Rows(x.in_order(rows, layout.inputs));
    x.rounded = workspace<Rounded, CodedMatrix>(rows, units);
    for (int64_t m = 0; m < rows; ++m) round_row(x.values[m], layout.inputs, wants_words(layout.codes), x.rounded[m]);
  }
  for (int64_t n = 0; n < columns; n += kPanel) {
    const Panel panel = w.panel(first + n);
    const PanelGrid grid = panel.grid(0, layout.inputs / layout.group);
    const char* const end = reinterpret_cast<const char*>(w.panel(first + n + 2 * kPanel).words);
    const int64_t lines = divide_up((end - panel.ahead) / 64, tiles * units);
    const Pairs* const expanded = many ? kernels.expand(panel) : nullptr;
    for (int64_t m = 0, count; m < rows; m += count) {
      count = many && rows - m >= kTallRows ? kTallRows : std::min<int64_t>(rows - m, kIntegerRows);
      const Rounded* own[kTallRows];
      Floats sums[kTallRows * kPanelVectors];
      for (int64_t i = 0; i < count; ++i) own[i] = x.rounded[x.place(m + i)];
      const auto tile = count == kTallRows ? kernels.tall : kernels.by_rows[count];
      tile(own, panel, expanded, grid, sums, panel.ahead < end ? lines : 0);
      for (int64_t i = 0; i < count; ++i) {
        if (columns - n >= kPanel) std::memcpy(out[m + i] + n, sums + i * kPanelVectors, kPanel * sizeof(float));
        else std::memcpy(out[m + i] + n, sums + i * kPanelVectors, (columns - n) * sizeof(float));
      }
    }
  }
}

// sums[rows, columns] += d_out @ the inputs from `first` on. Both are whole units. Nothing is rounded to integers.
inline void backward(Operand d_out, CodedMatrix w, int64_t rows, int64_t first, int64_t columns, Matrix<float> sums) {
  const Matrix<float> part = workspace<float, CodedMatrix>(rows, kPanelColumns);
  for (int64_t n = 0; n < w.layout->outputs && rows; n += 1024) {
    const int64_t outputs = std::min<int64_t>(w.layout->outputs - n, 1024), depth = divide_up(outputs, kPanel) * kPanel;
    Operand own = d_out.from(0, n);
    if (outputs < depth) {
      const Matrix<Bf16> padded = scratch<Bf16, Panel>(rows, depth);
      for (int64_t m = 0; m < rows; ++m) std::copy_n(own[m], outputs, padded[m]);
      own = padded;
    }
    for (int64_t k = 0; k < columns; k += kPanelColumns) {
      const int64_t inputs = std::min<int64_t>(columns - k, kPanelColumns);
      multiply_transposed(own, w.decoded(first + k, inputs, n, outputs), rows, inputs, depth, part);
      for (int64_t m = 0; m < rows; ++m) {
        for (int64_t i = 0; i < inputs; i += kLanes) {
          store(sums[m] + k + i, load<Floats>(sums[m] + k + i) + load<Floats>(part[m] + i));
        }
      }
    }
  }
}

// An expert's matrix as the expert kernels see every format's: [width, hidden], from some row and column on.
// Its two products take `sums` in the order of their columns, and need them to start as zeros.
struct CodedOperand : CodedMatrix {
  bool is_down;
  int64_t row = 0, column = 0;

  CodedOperand from(int64_t rows, int64_t columns = 0) const { return {*this, is_down, row + rows, column + columns}; }
};

inline void multiply_transposed(Rows x, CodedOperand w, int64_t rows, int64_t columns, int64_t, Matrix<float> out) {
  w.is_down ? backward(x.values, w, rows, w.row, columns, out) : forward(x, w, rows, w.row, columns, out);
}

inline void multiply_add(Rows x, CodedOperand w, int64_t rows, int64_t columns, int64_t, Matrix<float> sums) {
  w.is_down ? forward(x, w, rows, w.column, columns, sums) : backward(x.values, w, rows, w.column, columns, sums);
}

INLINE void narrow_row(const float* sums, int64_t columns, Bf16* out) {
  for (int64_t n = 0; n < columns; n += kLanes) narrow(out + n, load<Floats>(sums + n));
}

}  // namespace pagedmoe
