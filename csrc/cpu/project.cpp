// Line norms and their projections on the CPU. A layer is projected straight after it is measured,
// while it is still in cache.
#include "entry.h"
#include "measure.h"
#include "nearest_columns.h"
#include "nearest_rows.h"
#include "sum_squares.h"

namespace lipkern::LK_ISA {
namespace {

template <class T>
void scale_weight(T* weight, int64_t size, double factor, int threads) {
  if (factor == 1) return;
  if (!is_factor_in_range<Compute<T>>(factor)) return scale_in_double(weight, size, 1, factor);
  constexpr int lanes = kLanes<Compute<T>>;
  parallel_runs(threads, size / lanes, [=](int, int64_t begin, int64_t end) {
    const Compute<T> by = Compute<T>(factor);
    const auto multiply = [=](T* at) { store(at, load(at) * by); };
    // This runs backwards along the streams that were summed, whose ends are likely in cache.
    T* const first = weight + begin * lanes;
    const int64_t stream_length = (end - begin) / kStreams * lanes;
    for (int64_t i = begin * lanes + kStreams * stream_length; i < end * lanes; i += lanes) {
      multiply(weight + i);
    }
    for (int64_t i = stream_length - lanes; i >= 0; i -= lanes) {
      LK_UNROLL
      for (int r = 0; r < kStreams; ++r) multiply(first + r * stream_length + i);
    }
  });
  for (int64_t i = size - size % lanes; i < size; ++i) {
    weight[i] = to_storage<T>(load_value(weight[i]) * Compute<T>(factor));
  }
}

template <class T>
void project_gains(const Layer& layer) {
  T* const weight = static_cast<T*>(layer.weight);
  const double floor = get_norm_floor(layer);
  visit_gains(layer, [&](int64_t first, int64_t count, Doubles gains) {
    const unsigned outside = mask_positive(gains - layer.cap) | mask_positive(floor - gains);
    for (unsigned rest = outside & ((1u << count) - 1); rest != 0; rest &= rest - 1) {
      const int lane = std::countr_zero(rest);
      scale_in_double(weight + first + lane, 1, 1,
                      compute_scale_factor<Compute<T>>(layer, gains[lane]));
    }
  });
}

// Moves each line to its nearest point if `write`, which only rows of squares may leave unset.
// Returns the norm from before.
template <class T>
double search_lines(const Layer& layer, bool write, int threads, const Update& update,
                    double* line_norms = nullptr) {
  const bool by_rows = layer.sum == Sum::rows;
  const int64_t strip = by_rows ? 1 : ColumnProjector<T>::count_strip_channels(layer);
  const int64_t strips = by_rows ? layer.rows : ceil_div(layer.channels, strip);
  const int64_t count = strips * layer.groups;
  const int64_t vectors = by_rows ? layer.width() / kLanes<Compute<T>> : layer.rows;
  const int inner = vectors > kPiece && count < 2 * threads ? threads : 1;
  if (!by_rows || inner > 1) update.run_all(layer.size(), threads);
  return find_largest(threads / inner, count, [&](int64_t first, int64_t last) {
    if (by_rows) {
      const RowProjector<T> projector(layer, write, inner, line_norms);
      return (inner > 1 ? Update{} : update)
          .visit_rows(first, last, layer.width(), projector.get_batch(),
                      [&](int64_t a, int64_t b) { return projector.project(a, b); });
    }
    ColumnProjector<T> projector(layer, inner);
    double largest = 0;
    for (int64_t i = first; i < last; ++i) {
      const int64_t channel = i % strips * strip,
                    width = min_int64(strip, layer.channels - channel);
      if (line_norms) {
        const double* const norms = line_norms + i / strips * layer.channels + channel;
        if (!needs_line_search(layer, *std::max_element(norms, norms + width))) continue;
      }
      largest = max_propagate_nan(largest, projector.project(i / strips, channel, width));
    }
    return largest;
  });
}

template <class T>
double project_layer(const Layer& layer, const Projection& projection, int threads,
                     const Update& update) {
  if (layer.size() == 0 && projection.measure) return 0;
  const Method method = projection.skip.get() == 0 ? projection.method : Method::none;
  // A step projects a row while it is in the L1 cache. Any other projection measures the whole
  // weight first, so that it leaves a weight with a non-finite element unchanged.
  if (update && method == Method::nearest && layer.sum == Sum::rows) {
    return search_lines<T>(layer, true, threads, update);
  }
  const auto read_norm = [&] { return read(projection.norms, projection.norms_dtype, layer.slot); };
  const bool has_square_columns = layer.squares && layer.sum == Sum::columns && layer.size() != 0;
  if (has_square_columns && method == Method::nearest) {
    if (!projection.measure && !needs_line_search(layer, read_norm())) return read_norm();
    ColumnScaler<T> scaler(layer, threads);
    const double norm = scaler.measure(update);
    if (needs_line_search(layer, norm)) scaler.project();
    return projection.measure ? norm : read_norm();
  }
  // Long lines keep their norms for the second pass, which skips those within the cap.
  const bool has_square_rows = layer.squares && layer.sum == Sum::rows;
  const bool keeps_rows = has_square_rows && layer.width() >= 512;
  const bool keeps_columns = !layer.squares && layer.sum == Sum::columns && layer.taps == 1 &&
                             !layer.pattern_table && layer.rows >= 128 && method == Method::nearest;
  Buffer<double> buffer;
  double* const line_norms =
      !projection.measure || !(keeps_rows || keeps_columns)
          ? nullptr
          : buffer.reserve(keeps_rows ? layer.rows : layer.groups * layer.channels);
  double norm = !projection.measure     ? read_norm()
                : layer.sum == Sum::all ? measure_frobenius<T>(layer, threads, update)
                : has_square_columns    ? ColumnScaler<T>(layer, threads).measure(update)
                : has_square_rows       ? search_lines<T>(layer, false, threads, update, line_norms)
                                        : measure_layer<T>(layer, threads, update, line_norms);
  if (method == Method::rescale) {
    const auto factor = compute_scale_factor<Compute<T>>(layer, norm);
    scale_weight(static_cast<T*>(layer.weight), layer.size(), factor, threads);
  } else if (method == Method::nearest && needs_line_search(layer, norm)) {
    if (layer.sum == Sum::diagonal) {
      project_gains<T>(layer);
    } else if (layer.size() != 0) {
      const double largest = search_lines<T>(layer, true, threads, {}, line_norms);
      if (projection.measure) norm = largest;
    }
  }
  return norm;
}

}  // namespace

void project_layers(int threads, const std::vector<Layer>& layers, const Projection& projection,
                    const UpdateRange& update) {
  const auto run_layer = [&](size_t i, int layer_threads) {
    const Layer& layer = layers[i];
    const double norm = with_storage(layer.dtype, [&](auto type) {
      return project_layer<decltype(type)>(layer, projection, layer_threads,
                                           {update ? &update : nullptr, i});
    });
    record_norm(projection, layer, norm);
  };
  // This is the work per element, relative to measuring it.
  const int64_t work = update ? 4 : projection.method == Method::nearest ? 2 : 1;
  int64_t total = 0;
  for (const Layer& layer : layers) total += layer.size();
  if (total * work < (1 << 15)) threads = 1;

  // A thread takes a whole layer, with no barrier, unless that would leave the others idle.
  // Barriers cost a small layer more than a somewhat uneven load.
  const int64_t shared_above = std::max({kParallelThreshold / work, total / (8 * threads),
                                         min_int64(kParallelThreshold, total / (3 * threads))});
  std::vector<std::pair<int64_t, size_t>> unshared;  // The cost up to its middle, and its index.
  int64_t cost = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (threads == 1 || layers[i].size() > shared_above) {
      run_layer(i, threads);
    } else {
      const int64_t layer_cost = layers[i].size() + 1024 / work;  // A layer has a fixed cost too.
      unshared.emplace_back(cost + layer_cost / 2, i);
      cost += layer_cost;
    }
  }
  // Each thread gets the same layers at every call, and mostly finds them in its cache.
  parallel_runs(unshared.size() > 1 ? threads : 1, cost, [&](int, int64_t begin, int64_t end) {
    auto entry = std::lower_bound(unshared.begin(), unshared.end(), std::pair{begin, size_t{0}});
    for (; entry != unshared.end() && entry->first < end; ++entry) run_layer(entry->second, 1);
  });
}

void project(const Context& context, const std::vector<Layer>& layers,
             const Projection& projection) {
  project_layers(context.threads, layers, projection, {});
}

}  // namespace lipkern::LK_ISA
