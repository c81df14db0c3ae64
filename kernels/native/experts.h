// What the expert kernels for serving and for training share. Each is two passes over a `Work` list: one makes the
// [rows, F] arrays from products with transposed matrices, and one makes [rows, H] from those.
#pragma once

#include <initializer_list>

#include "calls.h"
#include "packed.h"
#include "quantised.h"

namespace pagedmoe {

// Both activations are x * sigmoid(x * (linear + cubic * x^2)).
struct Activation {
  float linear, cubic;

  explicit Activation(bool gelu) : linear(gelu ? 1.59576912f : 1), cubic(gelu ? 1.59576912f * 0.044715f : 0) {}
  Floats sigmoid(Floats x) const { return 1.f / (1.f + exponential(-x * (linear + cubic * x * x))); }
  Floats slope(Floats x, Floats s) const { return s + x * s * (1.f - s) * (linear + 3 * cubic * x * x); }
};

// Adjacent rows of one expert. Those from `live` on are zeros in every input, as padding is, and so in every result.
template <typename Weights>
struct RunOf {
  int64_t first, rows, live;
  Weights gate, up, down;
};

// `Weights` is `Operand`, `PackedOperand` or a `QuantisedOperand`.
template <typename Weights>
class RunsOf {
 public:
  using Run = RunOf<Weights>;
  static constexpr bool kPacked = std::is_same_v<Weights, PackedOperand>;

  // Only plain weights show their `width` in their shape.
  RunsOf(ffi::ThreadPool& pool, const Values& weights, const Indices& blocks, const Indices& slots, const Indices& size,
         std::initializer_list<Values> inputs, int64_t width)
      : width(width), hidden(weights.dimensions()[3]), pool_(pool) {
    const int64_t block_rows = inputs.begin()->dimensions()[1];
    for (int64_t item = 0; item < *size.typed_data(); ++item) {
      int64_t first = blocks.typed_data()[item] * block_rows;
      auto matrix = [&](int index) -> Weights {
        Operand stored = as_rows(weights).from((slots.typed_data()[item] * 3 + index) * weights.dimensions()[2]);
        if constexpr (std::is_same_v<Weights, Operand>) return stored;
        else return {stored.data, width, hidden};
      };
      Run* last = runs_.empty() ? nullptr : &runs_.back();
      if (last && last->gate.data == matrix(0).data && last->first + last->rows == first && last->rows < cached_rows(hidden)) {
        last->rows += block_rows;
      } else {
        runs_.push_back({first, block_rows, 0, matrix(0), matrix(1), matrix(2)});
      }
    }
    for (Run& run : runs_) {
      auto is_zero = [&](const Values& input) {
        Operand row = as_rows(input).from(run.first + run.live - 1);
        return std::all_of(row[0], row[1], [](Bf16 value) { return (value & 0x7fff) == 0; });
      };
      for (run.live = run.rows; run.live && std::all_of(inputs.begin(), inputs.end(), is_zero);) --run.live;
    }
  }

  // Calls `task(run, first column, columns)` over the F columns of every run.
  template <typename Task>
  void across_width(const Task& task) {
    const int64_t piece = piece_size(width, pieces(), 32, 256);
    across(width, kPacked ? divide_up(piece, kStrip) * kStrip : piece, task);
  }

  // Sets the runs' rows of `out` [rows, H] to the sums that `add(run, first column, columns, sums)` makes.
  template <typename Add>
  void across_hidden(Matrix<Bf16> out, const Add& add) {
    across(hidden, piece_size(hidden, pieces(), 256, 1024), [&](const Run& run, int64_t at, int64_t columns) {
      Matrix<float> sums = scratch<float>(run.rows, columns);
      add(run, at, columns, sums);
      for (int64_t row = 0; row < run.rows; ++row) write_sums(sums[row], columns, out[run.first + row] + at);
    });
  }

  const int64_t width, hidden;

 private:
  int64_t pieces() const { return divide_up(4 * std::max<int64_t>(pool_.num_threads(), 1), runs_.size() + runs_.empty()); }

  template <typename Task>
  void across(int64_t length, int64_t piece, const Task& task) {
    const int64_t count = divide_up(length, piece);
    parallel_for(pool_, runs_.size() * count, [&](int64_t i) {
      task(runs_[i / count], i % count * piece, std::min(piece, length - i % count * piece));
    });
  }

  ffi::ThreadPool& pool_;
  std::vector<Run> runs_;
};

// The forward pass. `shifts` is null, or what LoRA adds to the gate and up products.
template <typename Weights>
void run_forward(RunsOf<Weights>& runs, Activation activation, Operand rows, const Operand* shifts, Matrix<Bf16> inner,
                 Matrix<Bf16> out) {
  runs.across_width([&](const auto& run, int64_t at, int64_t columns) {
    Matrix<float> gates = scratch<float>(2 * run.rows, columns), ups = gates.from(run.rows);
    multiply_transposed(rows.from(run.first), run.gate.from(at), run.live, columns, runs.hidden, gates);
    multiply_transposed(rows.from(run.first), run.up.from(at), run.live, columns, runs.hidden, ups);
    for (int64_t row = 0; row < run.rows; ++row) {
      for (int64_t n = 0; n < columns; n += kLanes) {
        Floats gate = load<Floats>(gates[row] + n), up = load<Floats>(ups[row] + n);
        if (shifts) gate += widen(shifts[0][run.first + row] + at + n), up += widen(shifts[1][run.first + row] + at + n);
        narrow(inner[run.first + row] + at + n, gate * activation.sigmoid(gate) * up);
      }
    }
  });
  runs.across_hidden(out, [&](const auto& run, int64_t at, int64_t columns, Matrix<float> sums) {
    multiply_add(inner.from(run.first), run.down.from(0, at), run.live, columns, runs.width, sums);
  });
}

// The arguments that every expert kernel begins with: the activation, the weights and the `Work` list.
inline auto bind_experts() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<bool>("gelu").Arg<Values>().Arg<Indices>().Arg<Indices>().Arg<Indices>();
}

}  // namespace pagedmoe
