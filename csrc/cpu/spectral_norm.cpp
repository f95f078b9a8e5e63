// Spectral normalisation on the CPU. A row serves both products of an iteration while it is in the
// L1 cache, and a layer is scaled straight after it is read. Sums are split by shape alone, so
// results do not depend on the threads.
#include <algorithm>

#include "buffer.h"
#include "entry.h"
#include "parallel.h"
#include "simd.h"

namespace lipkern::LK_ISA {
namespace {

// A layer is split into parts of at least this many elements, for the threads to share.
constexpr int64_t kPartSize = 1 << 16, kMaxParts = 16;

// Elements that are added in the compute type, before their sum goes into a double.
constexpr int64_t kSumLength = 1 << 13;

template <class A, class B>
LK_SINGLE_INSTANCE double compute_dot(const A* a, const B* b, int64_t count) {
  using S = Compute<A>;
  constexpr int lanes = kLanes<S>;
  double total = 0;
  int64_t i = 0;
  while (i + lanes <= count) {
    const int64_t end = min_int64(i + kSumLength, count);
    Vector<S> sums[4] = {};
    for (; i + 4 * lanes <= end; i += 4 * lanes) {
      LK_UNROLL
      for (int k = 0; k < 4; ++k) sums[k] += load(a + i + k * lanes) * load(b + i + k * lanes);
    }
    for (; i + lanes <= end; i += lanes) sums[0] += load(a + i) * load(b + i);
    total += add_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  S rest = 0;
  for (; i < count; ++i) rest += load_value(a[i]) * load_value(b[i]);
  return total + rest;
}

// result[i] = f(inputs[i]...), rounded to the nearest value.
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

int64_t count_parts(const NormalizedLayer& layer) {
  return std::clamp<int64_t>(min_int64(layer.size() / kPartSize, layer.rows / 8), 1, kMaxParts);
}

template <class T>
class Normalizer {
  using S = Compute<T>;

 public:
  Normalizer(const NormalizedLayer& layer, int threads)
      : layer_(layer),
        saved_(layer),
        weight_(static_cast<const T*>(layer.weight)),
        result_(static_cast<T*>(layer.result)),
        parts_(count_parts(layer)),
        threads_(threads) {}

  void run_forward() {
    const int width = layer_.width();
    const T *const u = static_cast<const T*>(layer_.u), *const v = static_cast<const T*>(layer_.v);
    for (int i = 0; i < layer_.rows; ++i) saved_.u[i] = load_value(u[i]);
    for (int j = 0; j < width; ++j) saved_.columns[j] = load_value(v[layer_.locate_column(j)]);
    if (layer_.iterations == 0) *saved_.sigma = S(compute_sigma());
    Buffer<S> partials;
    for (int i = 0; i < layer_.iterations; ++i) iterate(partials.reserve(parts_ * width));
    for (int j = 0; j < width; ++j) saved_.v[layer_.locate_column(j)] = saved_.columns[j];

    const S factor = 1 / *saved_.sigma;
    visit_parts(layer_.size(), true, [&](int64_t, int64_t begin, int64_t end) {
      map_elements(
          result_ + begin, end - begin, [=](auto w) { return w * factor; }, weight_ + begin);
    });
  }

  // G / sigma - <G, W> / sigma^2 * u v^T
  void run_backward() {
    const T* const grad = static_cast<const T*>(layer_.grad);
    const double dot = add_parts(layer_.size(), [&](int64_t begin, int64_t end) {
      return compute_dot(grad + begin, weight_ + begin, end - begin);
    });
    const double sigma = *saved_.sigma;
    const S factor = S(1 / sigma), slope = S(dot / sigma / sigma);
    const int64_t runs = int64_t{layer_.outer} * layer_.rows, inner = layer_.inner;
    visit_parts(runs, true, [&](int64_t, int64_t begin, int64_t end) {
      int64_t outer = begin / layer_.rows, row = begin % layer_.rows;
      for (int64_t run = begin; run < end; ++run) {
        const auto combine = [factor, share = slope * saved_.u[row]](auto g, auto v) {
          return g * factor - v * share;
        };
        map_elements(result_ + run * inner, inner, combine, grad + run * inner,
                     saved_.columns + outer * inner);
        if (++row == layer_.rows) row = 0, ++outer;
      }
    });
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
    double sums[kMaxParts], total = 0;
    visit_parts(count, false, [&](int64_t part, int64_t begin, int64_t end) {
      sums[part] = compute_sum(begin, end);
    });
    for (int64_t part = 0; part < parts_; ++part) total += sums[part];
    return total;
  }

  // Calls `f` with each contiguous run of the row, and the index of its first column.
  template <class F>
  LK_INLINE void visit_runs(int64_t row, F f) const {
    for (int64_t outer = 0; outer < layer_.outer; ++outer) {
      f(weight_ + (outer * layer_.rows + row) * layer_.inner, outer * layer_.inner);
    }
  }

  LK_INLINE double multiply_row(int64_t row) const {
    double product = 0;
    visit_runs(row, [&](const T* run, int64_t column) {
      product += compute_dot(run, saved_.columns + column, layer_.inner);
    });
    return product;
  }

  double compute_sigma() const {
    return add_parts(layer_.rows, [&](int64_t begin, int64_t end) {
      double sum = 0;
      for (int64_t row = begin; row < end; ++row) sum += saved_.u[row] * multiply_row(row);
      return sum;
    });
  }

  void iterate(S* z) {
    const int64_t width = layer_.width();
    visit_parts(layer_.rows, false, [&](int64_t part, int64_t begin, int64_t end) {
      S* const own = z + part * width;
      std::fill_n(own, width, S{0});
      for (int64_t row = begin; row < end; ++row) {
        const S y = saved_.u[row] = S(multiply_row(row));
        visit_runs(row, [&](const T* run, int64_t column) {
          map_elements(
              own + column, layer_.inner, [=](auto sum, auto w) { return sum + w * y; },
              own + column, run);
        });
      }
    });
    for (int64_t part = 1; part < parts_; ++part) {
      map_elements(z, width, [](auto a, auto b) { return a + b; }, z, z + part * width);
    }
    const PowerStep step(add_squares(saved_.u, layer_.rows), add_squares(z, width), layer_.eps);
    for (int i = 0; i < layer_.rows; ++i) saved_.u[i] = S(saved_.u[i] * step.u_factor);
    for (int j = 0; j < width; ++j) saved_.columns[j] = S(z[j] * step.v_factor);
    *saved_.sigma = S(step.sigma);
  }

  const NormalizedLayer layer_;
  const Saved<S> saved_;
  const T* const weight_;
  T* const result_;
  const int64_t parts_;
  const int threads_;
};

}  // namespace

void normalize_weights(const Context& context, Dtype dtype,
                       const std::vector<NormalizedLayer>& layers) {
  const auto run_layer = [&](const NormalizedLayer& layer, int threads) {
    with_storage(dtype, [&](auto type) {
      Normalizer<decltype(type)> normalizer(layer, threads);
      layer.grad ? normalizer.run_backward() : normalizer.run_forward();
    });
  };
  // A thread takes a whole layer, with no barrier, unless that would leave the others idle.
  int64_t total = 0;
  for (const NormalizedLayer& layer : layers) total += layer.size();
  const int threads = total < kPartSize ? 1 : context.threads;
  std::vector<const NormalizedLayer*> unshared;
  for (const NormalizedLayer& layer : layers) {
    if (count_parts(layer) > 1 && layer.size() > total / (4 * threads)) {
      run_layer(layer, threads);
    } else {
      unshared.push_back(&layer);
    }
  }
  std::ranges::sort(unshared, std::greater{}, &NormalizedLayer::size);
  parallel_tasks(threads, int64_t(unshared.size()), [&](int64_t i) { run_layer(*unshared[i], 1); });
}

}  // namespace lipkern::LK_ISA
