// Spectral normalisation on the CPU, where memory bandwidth sets the time. A row serves both
// products of an iteration while it is in cache. Sums are split by shape alone, so results do not
// depend on the thread count.
#include <algorithm>
#include <numeric>

#include "buffer.h"
#include "entry.h"
#include "parallel.h"
#include "simd.h"

namespace lipkern::LK_ISA {
namespace {

// A layer is split into parts of at least this many elements, for the threads to share.
constexpr int64_t kPartSize = 1 << 15, kMaxParts = 16;

// Rows that are read together, which keeps more cache misses in flight than one row does.
constexpr int kRowCount = 4;

// The elements of <G, W> that are added in the compute type, before their sum goes into a double.
constexpr int64_t kSumLength = 1 << 13;

// A result of this size is written past the caches, so that its old contents are not read first.
// A smaller one is likely to be in cache already, and to stay there until the layer reads it.
constexpr int64_t kMinStreamedBytes = 1 << 20, kCacheLineBytes = 64;

// Adds the dot product of a + k * a_pitch and b + k * b_pitch to each totals[k].
template <class A, class B>
LK_SINGLE_INSTANCE void add_dots(double (&totals)[kRowCount], const A* a, int64_t a_pitch,
                                 const B* b, int64_t b_pitch, int64_t count) {
  constexpr int lanes = kLanes<Compute<A>>;
  Vector<Compute<A>> sums[kRowCount] = {};
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    LK_UNROLL
    for (int k = 0; k < kRowCount; ++k) {
      sums[k] += load(a + k * a_pitch + i) * load(b + k * b_pitch + i);
    }
  }
  LK_UNROLL
  for (int k = 0; k < kRowCount; ++k) {
    auto sum = add_lanes(sums[k]);
    LK_NO_UNROLL
    for (int64_t j = i; j < count; ++j) {
      sum += load_value(a[k * a_pitch + j]) * load_value(b[k * b_pitch + j]);
    }
    totals[k] += sum;
  }
}

// Writes result[i] = f(inputs[i]...), rounded to the nearest value.
template <class T, class F, class... Inputs>
LK_INLINE void map_elements(T* result, int64_t count, F f, const Inputs*... inputs) {
  constexpr int lanes = kLanes<Compute<T>>;
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    store(result + i, f(load(inputs + i)...), Vector<uint32_t>{} + kNearestDither);
  }
  for (; i < count; ++i) result[i] = to_storage<T>(f(load_value(inputs[i])...), kNearestDither);
}

template <class S>
LK_SINGLE_INSTANCE double add_squares(const S* values, int64_t count) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) total += double{values[i]} * values[i];
  return total;
}

template <class T>
class Normalizer {
  using S = Compute<T>;

 public:
  Normalizer(const Normalization& layer, int threads)
      : layer_(layer),
        saved_(layer),
        weight_(static_cast<const T*>(layer.weight)),
        parts_(std::clamp<int64_t>(min_int64(layer.size() / kPartSize, layer.rows / 32), 1,
                                   kMaxParts)),
        threads_(threads),
        columns_(scratch_.reserve((layer.iterations ? 1 + parts_ : 1) * layer.width())) {}

  void run_forward() {
    const int width = layer_.width();
    T *const u = static_cast<T*>(layer_.u), *const v = static_cast<T*>(layer_.v);
    const auto copy = [](auto x) { return x; };
    map_elements(saved_.u, layer_.rows, copy, u);
    for (int j = 0; j < width; ++j) columns_[j] = load_value(v[layer_.locate_column(j)]);
    for (int i = 0; i < layer_.iterations; ++i) iterate();
    for (int j = 0; j < width; ++j) saved_.v[layer_.locate_column(j)] = columns_[j];
    if (layer_.iterations == 0) {
      *saved_.sigma = S(compute_sigma());
    } else {
      map_elements(u, layer_.rows, copy, saved_.u);
      map_elements(v, width, copy, saved_.v);
    }
    write_result(weight_, [factor = 1 / *saved_.sigma](auto w, S, auto) { return w * factor; });
  }

  // Writes G / sigma - <G, W> / sigma^2 * u v^T.
  void run_backward() {
    for (int j = 0; j < layer_.width(); ++j) columns_[j] = saved_.v[layer_.locate_column(j)];
    const T* const grad = static_cast<const T*>(layer_.grad);
    const double dot = add_parts(layer_.size(), [&](int64_t i, int64_t end) {
      double sums[kRowCount] = {}, total = 0;
      while (const int64_t length = min_int64((end - i) / kRowCount, kSumLength)) {
        add_dots(sums, grad + i, length, weight_ + i, length, length);
        i += kRowCount * length;
      }
      for (; i < end; ++i) total += load_value(grad[i]) * load_value(weight_[i]);
      return std::accumulate(sums, sums + kRowCount, total);
    });
    const double sigma = *saved_.sigma;
    const S factor = S(1 / sigma), slope = S(dot / sigma / sigma);
    write_result(grad, [=](auto g, S u, auto v) { return g * factor - v * (slope * u); });
  }

 private:
  // A second pass goes `backwards`, since the end of the first is most likely to be in cache.
  template <class F>
  void visit_parts(int64_t count, bool backwards, F f) const {
    parallel_runs(threads_, parts_, [&](int, int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        const int64_t part = backwards ? first + last - 1 - i : i;
        f(part, count * part / parts_, count * (part + 1) / parts_);
      }
    });
  }

  template <class F>
  double add_parts(int64_t count, F compute_sum) const {
    double sums[kMaxParts];
    visit_parts(count, false, [&](int64_t part, int64_t begin, int64_t end) {
      sums[part] = compute_sum(begin, end);
    });
    return std::accumulate(sums, sums + parts_, 0.0);
  }

  // Writes f(element of `input`, u of its row, v of its column) to each element of the result.
  template <class F>
  void write_result(const T* input, F f) const {
    const int64_t inner = layer_.inner;
    [[maybe_unused]] const bool is_streamed =
        layer_.size() * int64_t{sizeof(T)} >= kMinStreamedBytes &&
        (uintptr_t(layer_.result) | inner * sizeof(T)) % kCacheLineBytes == 0;
    visit_parts(layer_.size() / inner, true, [&, f](int64_t, int64_t begin, int64_t end) {
      int64_t outer = begin / layer_.rows, row = begin % layer_.rows;
      for (int64_t run = begin; run < end; ++run) {
        T* const result = static_cast<T*>(layer_.result) + run * inner;
        const T* const x = input + run * inner;
        const S* const v = columns_ + outer * inner;
        const auto combine = [f, u = saved_.u[row]](auto x, auto v) { return f(x, u, v); };
        if (++row == layer_.rows) row = 0, ++outer;
#ifdef LK_X86
        if (!is_16_bit<T> && is_streamed) {
          for (int64_t i = 0, count = inner; i < count; i += kLanes<S>) {
            LK_X86(stream_ps)(reinterpret_cast<float*>(result + i),
                              Vector<float>(combine(load(x + i), load(v + i))));
          }
          continue;
        }
#endif
        map_elements(result, inner, combine, x, v);
      }
#ifdef LK_X86
      _mm_sfence();  // Orders the streamed stores before another thread's loads.
#endif
    });
  }

  // Computes y = W v for rows [begin, end), a few rows at a time, and calls f(row, count, y, pitch)
  // for each group. A leftover row is a group with a pitch of 0, and zeros after its own product.
  template <class F>
  LK_INLINE void multiply_rows(int64_t begin, int64_t end, F f) const {
    for (int64_t row = begin; row < end;) {
      const int64_t pitch = row + kRowCount <= end ? layer_.inner : 0;
      double y[kRowCount] = {};
      visit_runs(row, [&](const T* run, int64_t column) {
        add_dots(y, run, pitch, columns_ + column, 0, layer_.inner);
      });
      const int count = pitch ? kRowCount : 1;
      std::fill(y + count, y + kRowCount, 0);
      f(row, count, y, pitch);
      row += count;
    }
  }

  // Calls `f` with each contiguous run of the row, and the index of its first column.
  template <class F>
  LK_INLINE void visit_runs(int64_t row, F f) const {
    for (int64_t outer = 0; outer < layer_.outer; ++outer) {
      f(weight_ + (outer * layer_.rows + row) * layer_.inner, outer * layer_.inner);
    }
  }

  double compute_sigma() const {
    return add_parts(layer_.rows, [&](int64_t begin, int64_t end) {
      double sum = 0;
      multiply_rows(begin, end, [&](int64_t row, int count, const double* y, int64_t) {
        for (int k = 0; k < count; ++k) sum += saved_.u[row + k] * y[k];
      });
      return sum;
    });
  }

  void iterate() {
    const int64_t width = layer_.width();
    S* const z = columns_ + width;
    visit_parts(layer_.rows, false, [&](int64_t part, int64_t begin, int64_t end) {
      S* const sums = z + part * width;
      std::fill_n(sums, width, S{0});
      multiply_rows(begin, end, [&](int64_t row, int count, const double* y, int64_t pitch) {
        std::copy_n(y, count, saved_.u + row);
        const auto add_rows = [y0 = S(y[0]), y1 = S(y[1]), y2 = S(y[2]), y3 = S(y[3])](
                                  auto sum, auto w0, auto w1, auto w2, auto w3) {
          return sum + w0 * y0 + w1 * y1 + w2 * y2 + w3 * y3;
        };
        visit_runs(row, [&](const T* w, int64_t column) {
          map_elements(sums + column, layer_.inner, add_rows, sums + column, w, w + pitch,
                       w + 2 * pitch, w + 3 * pitch);
        });
      });
    });
    for (int64_t part = 1; part < parts_; ++part) {
      map_elements(z, width, [](auto a, auto b) { return a + b; }, z, z + part * width);
    }
    const PowerStep step(add_squares(saved_.u, layer_.rows), add_squares(z, width), layer_.eps);
    for (int i = 0; i < layer_.rows; ++i) saved_.u[i] = S(saved_.u[i] * step.u_factor);
    for (int j = 0; j < width; ++j) columns_[j] = S(z[j] * step.v_factor);
    *saved_.sigma = S(step.sigma);
  }

  const Normalization layer_;
  const Saved<S> saved_;
  const T* const weight_;
  const int64_t parts_;
  const int threads_;
  Buffer<S> scratch_;
  S* const columns_;  // v in the order of the stored columns, followed by each part's W^T y.
};

}  // namespace

void normalize_weight(const Context& context, const Normalization& layer) {
  with_storage(layer.dtype, [&](auto type) {
    Normalizer<decltype(type)> normalizer(layer, context.threads);
    layer.grad ? normalizer.run_backward() : normalizer.run_forward();
  });
}

}  // namespace lipkern::LK_ISA
