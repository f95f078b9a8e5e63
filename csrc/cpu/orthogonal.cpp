// The step of small orthogonal layers, each group in cache on one thread.
//
// lipkern/_backends/orthogonal/step.py is the specification, except that a matrix is iterated
// as a convolution of one lag is. Every matrix here has the short side along its rows' vectors.
#include <cmath>

#include "buffer.h"
#include "entry.h"
#include "parallel.h"
#include "small_product.h"

namespace lipkern::LK_ISA {
namespace {

// `count` is a whole number of vectors.
template <class S>
LK_SINGLE_INSTANCE double sum_squares(const S* x, int64_t count) {
  double total = 0;
  for (int64_t first = 0; first < count; first += 1024) {
    Vector<S> sums{};
    for (int64_t i = first; i < min_int64(first + 1024, count); i += kLanes<S>) {
      sums += load(x + i) * load(x + i);
    }
    total += add_lanes(sums);
  }
  return total;
}

// Sets x to a x + b y.
template <class S>
LK_SINGLE_INSTANCE void mix_arrays(S* x, double a, const S* y, double b, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<S>) {
    store(x + i, S(a) * load(x + i) + S(b) * load(y + i));
  }
}

// One thread's memory for the groups of one layer. Its padding is zero, and stays so.
template <class S>
class OrthogonalGroup {
 public:
  LK_SINGLE_INSTANCE OrthogonalGroup(const OrthogonalLayer& layer, Buffer<S>& buffer)
      : layer_(layer), form_(*layer.form) {
    const int64_t columns = layer.channels * form_.phase_count;
    short_side_ = min_int64(layer.rows, columns), long_side_ = max_int64(layer.rows, columns);
    width_ = ceil_div(short_side_, kLanes<S>) * kLanes<S>;
    // Rows or planes that are a large power of two apart would compete for the cache's sets.
    const auto spread = [](int64_t count) { return count % 64 ? count : count + 64 / sizeof(S); };
    pitch_ = spread(width_);
    kernel_size_ = spread(long_side_ * pitch_), square_size_ = spread(short_side_ * pitch_);
    row_step_ = layer.rows > columns ? pitch_ : 1, column_step_ = layer.rows > columns ? 1 : pitch_;
    product_count_ = form_.count_products(), overlap_count_ = form_.count_overlaps();

    const int64_t lags = form_.lag_count * kernel_size_, combined = product_count_ * kernel_size_;
    const int64_t squares = max_int64(product_count_, 2) * square_size_;
    const int64_t tables = 2 * (form_.left.size() + form_.overlaps.size());
    S* next = buffer.reserve_zeros(2 * (lags + combined + squares + pitch_) + tables);
    const auto take = [&](int64_t count) { return (next += count) - count; };
    kernel_ = take(lags), change_ = take(lags), left_ = take(combined), right_ = take(combined);
    products_ = take(squares), overlaps_ = take(squares), vectors_ = take(2 * pitch_);
    const auto convert_table = [&](const std::vector<double>& table, int64_t rows) {
      S* const data = take(table.size());
      std::copy(table.begin(), table.end(), data);
      const int64_t count = table.size() / rows;
      return StridedMatrix<S>{data, rows, count, count, 1};
    };
    left_table_ = convert_table(form_.left, product_count_);
    right_table_ = convert_table(form_.right, product_count_);
    overlap_table_ = convert_table(form_.overlaps, overlap_count_);
    half_table_ = convert_table(form_.half_overlaps, overlap_count_);
  }

  // Returns the norm from before, or NaN if the group is deferred.
  double restore(int64_t group, const OrthogonalLimits& limits) {
    const double scale = load_normalized(group);
    if (std::isnan(scale)) return scale;
    center_overlaps();
    const double norm = scale * estimate_norm();
    if (form_.lag_count == 1) {
      for (int i = 1; !(spread_ <= mean_ * std::sqrt(2.5 * limits.max_matrix_error)); ++i) {
        if (i == limits.max_iterations) return NAN;
        iterate(0, 1);
        center_overlaps();
      }
      iterate(1, 1);
    } else {
      if (!(spread_ < limits.max_variation * mean_ * std::sqrt(double(short_side_)))) return NAN;
      for (size_t i = 0; i < limits.max_rates.size(); ++i) {
        if (i > 0) center_overlaps();
        iterate(0, limits.max_rates[i]);
      }
    }
    for_each_element(layer_.weight, group,
                     [cap = S(layer_.cap), kernel = kernel_](S& weight, int64_t i) {
                       weight = cap * kernel[i];
                     });
    return norm;
  }

  double bound_deviation(int64_t group, const OrthogonalLimits& limits) {
    load_group(layer_.weight, group, kernel_, 1 / layer_.cap);
    compute_overlaps(kernel_, half_table_);
    add_to_diagonal(-1);
    S *power = products_, *other = products_ + square_size_;
    const auto multiply_by_transpose = [&](const S* matrix) {
      multiply_matrices(view_rows(matrix, short_side_).transpose(), matrix, pitch_, other, pitch_,
                        width_);
    };
    std::fill_n(power, square_size_, S{0});
    double total = 0;
    for (int64_t lag = 0; lag < overlap_count_; ++lag) {
      const S* const overlap = overlaps_ + lag * square_size_;
      const double size = std::sqrt(sum_squares(overlap, square_size_));
      if (size < 1e-12) continue;
      total += size;
      multiply_by_transpose(overlap);
      mix_arrays(power, 1, other, 1 / size, square_size_);
    }
    if (total == 0) return 0;
    double square = total;
    for (int i = 0;; ++i, std::swap(power, other)) {
      const double size = std::sqrt(sum_squares(power, square_size_));
      square *= std::pow(size, 1.0 / (1 << i));
      if (i == limits.squarings) return std::sqrt(square);
      mix_arrays(power, 1 / size, power, 0, square_size_);
      multiply_by_transpose(power);
    }
  }

  void correct_gradient(int64_t group) {
    if (std::isnan(load_normalized(group))) return;
    load_group(layer_.gradient, group, change_, 1);
    compute_overlaps(change_, overlap_table_);
    multiply_overlaps();
    for_each_element(layer_.gradient, group, [change = change_](S& gradient, int64_t i) {
      gradient -= std::isfinite(change[i]) ? change[i] / 2 : 0;
    });
  }

 private:
  // Calls f(element, its index in a kernel of [lag][long side][short side]).
  template <class F>
  void for_each_element(const StridedKernel& tensor, int64_t group, F f) const {
    const int64_t channels = layer_.channels, step = column_step_, stride = tensor.channel_stride;
    for (int64_t row = 0; row < layer_.rows; ++row) {
      S* const data =
          static_cast<S*>(tensor.data) + (group * layer_.rows + row) * tensor.row_stride;
      for (size_t tap = 0; tap < tensor.tap_offsets.size(); ++tap) {
        S* const elements = data + tensor.tap_offsets[tap];
        const int64_t first = get_index(row, form_.tap_lags[tap], form_.tap_phases[tap]);
        for (int64_t c = 0; c < channels; ++c) f(elements[c * stride], first + c * step);
      }
    }
  }

  int64_t get_index(int64_t row, int64_t lag, int64_t phase) const {
    return lag * kernel_size_ + row * row_step_ + phase * layer_.channels * column_step_;
  }

  LK_SINGLE_INSTANCE void load_group(const StridedKernel& tensor, int64_t group, S* to,
                                     double factor) {
    std::fill_n(to, form_.lag_count * kernel_size_, S{0});
    for_each_element(tensor, group, [=](S& value, int64_t i) { to[i] = S(factor) * value; });
  }

  // Returns the root of the mean squared singular value, and divides by it. It is NaN if too
  // extreme.
  double load_normalized(int64_t group) {
    const int64_t count = form_.lag_count * kernel_size_;
    load_group(layer_.weight, group, kernel_, 1);
    const double scale = std::sqrt(sum_squares(kernel_, count) / short_side_);
    if (!(scale > 1e-12 && scale < 1e12)) return NAN;
    mix_arrays(kernel_, 1 / scale, kernel_, 0, count);
    return scale;
  }

  StridedMatrix<S> view_rows(const S* data, int64_t rows) const {
    return {data, rows, short_side_, pitch_, 1};
  }

  // Each plane of `to` is a combination of those of `from`.
  void combine_planes(const StridedMatrix<S>& table, const S* from, S* to, int64_t size) const {
    multiply_matrices(table, from, size, to, size, size);
  }

  // Computes Q[l] + Q[-l]^T, for the Q that `table` makes of the products of `others` and the
  // kernel.
  LK_SINGLE_INSTANCE void compute_overlaps(const S* others, const StridedMatrix<S>& table) {
    StridedMatrix<S> left_table = left_table_;
    left_table.rows = table.columns;
    combine_planes(left_table, others, left_, kernel_size_);
    combine_planes(right_table_, kernel_, right_, kernel_size_);
    for (int64_t r = 0; r < table.columns; ++r) {
      multiply_matrices(view_rows(left_ + r * kernel_size_, long_side_).transpose(),
                        right_ + r * kernel_size_, pitch_, products_ + r * square_size_, pitch_,
                        width_);
    }
    combine_planes(table, products_, overlaps_, square_size_);
    for (int64_t lag = 0; lag <= overlap_count_ / 2; ++lag) {
      S *first = overlaps_ + lag * square_size_,
        *second = overlaps_ + (overlap_count_ - 1 - lag) * square_size_;
      for (int64_t i = 0; i < short_side_; ++i) {
        for (int64_t j = first == second ? i : 0; j < short_side_; ++j) {
          first[i * pitch_ + j] = second[j * pitch_ + i] += first[i * pitch_ + j];
        }
      }
    }
  }

  // Sets `change_` to the kernel's convolution with the overlaps, cropped to its lags.
  LK_SINGLE_INSTANCE void multiply_overlaps() {
    // The factors are needed transposed, which reverses the lags.
    StridedMatrix<S> table = overlap_table_.transpose();
    table.data += (overlap_count_ - 1) * table.column_stride, table.column_stride *= -1;
    combine_planes(table, overlaps_, products_, square_size_);
    for (int64_t r = 0; r < product_count_; ++r) {
      multiply_matrices(view_rows(right_ + r * kernel_size_, long_side_),
                        products_ + r * square_size_, pitch_, left_ + r * kernel_size_, pitch_,
                        width_);
    }
    combine_planes(left_table_.transpose(), left_, change_, kernel_size_);
  }

  void add_to_diagonal(double value) {
    S* const center = overlaps_ + overlap_count_ / 2 * square_size_;
    for (int64_t i = 0; i < short_side_; ++i) center[i * (pitch_ + 1)] += S(value);
  }

  LK_SINGLE_INSTANCE void center_overlaps() {
    compute_overlaps(kernel_, half_table_);
    const S* const center = overlaps_ + overlap_count_ / 2 * square_size_;
    mean_ = 0;
    for (int64_t i = 0; i < short_side_; ++i) mean_ += center[i * (pitch_ + 1)];
    add_to_diagonal(-(mean_ /= short_side_));
    spread_ = std::sqrt(sum_squares(overlaps_, overlap_count_ * square_size_));
  }

  // Follows `center_overlaps`. The rates are multiples of Newton-Schulz's change.
  LK_SINGLE_INSTANCE void iterate(double min_rate, double max_rate) {
    multiply_overlaps();
    clear_absent_taps();
    const int64_t count = form_.lag_count * kernel_size_;
    const double polyak_rate = spread_ * spread_ / sum_squares(change_, count);
    const double rate = std::fmax(std::fmin(polyak_rate, max_rate / mean_), min_rate / mean_);
    mix_arrays(kernel_, 1 / std::sqrt(mean_), change_, -0.5 * rate / std::sqrt(mean_), count);
  }

  // The last lag of a strided kernel may lack some phases.
  void clear_absent_taps() {
    if (int64_t(form_.tap_lags.size()) == form_.lag_count * form_.phase_count) return;
    std::vector<char> is_present(form_.lag_count * form_.phase_count);
    for (size_t tap = 0; tap < form_.tap_lags.size(); ++tap) {
      is_present[form_.tap_lags[tap] * form_.phase_count + form_.tap_phases[tap]] = true;
    }
    for (size_t i = 0; i < is_present.size(); ++i) {
      for (int64_t row = 0; row < (is_present[i] ? 0 : layer_.rows); ++row) {
        S* const first = change_ + get_index(row, i / form_.phase_count, i % form_.phase_count);
        for (int64_t c = 0; c < layer_.channels; ++c) first[c * column_step_] = 0;
      }
    }
  }

  // Follows `center_overlaps`.
  LK_SINGLE_INSTANCE double estimate_norm() {
    S *const sum = products_, *const previous = vectors_, *const vector = vectors_ + pitch_;
    std::copy_n(overlaps_, square_size_, sum);
    for (int64_t lag = 1; lag < overlap_count_; ++lag) {
      mix_arrays(sum, 1, overlaps_ + lag * square_size_, 1, square_size_);
    }
    const auto advance = [&] {
      const double length = std::sqrt(sum_squares(vector, width_));
      mix_arrays(previous, 0, vector, length > 1e-15 ? 1 / length : 0, width_);
      multiply_matrices(view_rows(previous, 1), sum, pitch_, vector, pitch_, width_);
    };
    std::copy_n(sum, width_, vector);
    advance(), advance();
    mix_arrays(vector, 1, previous, std::sqrt(sum_squares(vector, width_)), width_);
    advance();
    double quotient = 0;
    for (int64_t i = 0; i < short_side_; ++i) quotient += previous[i] * vector[i];
    return std::sqrt(mean_ + std::fmax(quotient, 0));
  }

  const OrthogonalLayer& layer_;
  const OrthogonalForm& form_;
  int64_t short_side_, long_side_, width_, pitch_, kernel_size_, square_size_;
  int64_t row_step_, column_step_, product_count_, overlap_count_;
  StridedMatrix<S> left_table_, right_table_, overlap_table_, half_table_;
  S *kernel_, *change_;      // [lag][long side][short side]
  S *left_, *right_;         // [product][long side][short side]
  S *products_, *overlaps_;  // [product or overlap][short side][short side]
  S* vectors_;
  double mean_ = 0, spread_ = 0;  // Of the overlaps: lag 0's diagonal, and the norm of the rest.
};

template <class S>
void run_groups(int threads, std::vector<OrthogonalLayer>& layers, OrthogonalTask task,
                const OrthogonalLimits& limits) {
  std::vector<std::pair<size_t, int64_t>> groups;
  for (size_t i = 0; i < layers.size(); ++i) {
    for (int64_t g = 0; g < layers[i].form->group_count; ++g) groups.emplace_back(i, g);
  }
  std::vector<double> results(groups.size());
  parallel_tasks(threads, groups.size(), [&](int64_t index) {
    static thread_local Buffer<S> buffer;
    const auto [layer, group] = groups[index];
    OrthogonalGroup<S> worker(layers[layer], buffer);
    if (task == OrthogonalTask::restore) results[index] = worker.restore(group, limits);
    if (task == OrthogonalTask::bound) results[index] = worker.bound_deviation(group, limits);
    if (task == OrthogonalTask::correct) worker.correct_gradient(group);
  });
  for (size_t index = 0; index < groups.size(); ++index) {
    OrthogonalLayer& layer = layers[groups[index].first];
    layer.is_deferred |= std::isnan(results[index]);
    layer.result = layer.is_deferred ? NAN : std::fmax(layer.result, results[index]);
  }
}

}  // namespace

void orthogonalize(const Context& context, Dtype dtype, std::vector<OrthogonalLayer>& layers,
                   OrthogonalTask task, const OrthogonalLimits& limits) {
  const auto run = dtype == Dtype::float64 ? run_groups<double> : run_groups<float>;
  run(context.threads, layers, task, limits);
}

}  // namespace lipkern::LK_ISA
