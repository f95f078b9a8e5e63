// The nearest point of each line that runs down the columns, in l1 and l-infinity.
//
// A panel is one vector of neighbouring columns in every row. A bundle is one vector of channels,
// whose columns fill `taps` panels. A strip of bundles is first packed panel by panel, since rows
// that are a power of two apart would all compete for the same cache sets.
#pragma once

#include <span>

#include "buffer.h"
#include "line_totals.h"

namespace lipkern::LK_ISA {

template <class T>
class ColumnProjector {
  using S = Compute<T>;
  using V = Vector<S>;
  static constexpr int lanes = kLanes<S>, kHalves = Totals<S>::kHalves;
  // A strip should fit the L2 cache. One that exceeds the limit is read in place instead.
  static constexpr int64_t kPreferredBytes = 1 << 17, kMaxPackedBytes = 1 << 22;

 public:
  static int64_t count_strip_channels(const Layer& layer) {
    const int64_t bundle_bytes = layer.rows * layer.taps * kVectorBytes;
    const int64_t least = ceil_div(64, kVectorBytes * layer.taps);  // One cache line a row.
    const int64_t most = max_int64(256 / (lanes * layer.taps), least);
    return lanes * std::clamp(kPreferredBytes / bundle_bytes, least, most);
  }

  // `threads` share each panel, if it is long.
  ColumnProjector(const Layer& layer, int threads)
      : layer_(layer),
        end_(static_cast<const T*>(layer.weight) + layer.size()),
        threads_(threads),
        panels_(count_strip_channels(layer) / lanes * layer.taps),
        totals_(layer.taps),
        units_(kHalves * layer.count_units()),
        unit_of_tap_(layer.taps) {
    for (int i = 0; layer.disjoint_patterns && i < layer.patterns * layer.pattern_length; ++i) {
      const TapCount use = layer.pattern_table[i];
      if (use.count != 0) unit_of_tap_[use.tap] = i / layer.pattern_length;
    }
    // The odd pitch keeps the panels in different cache sets while they are packed.
    const int64_t bytes = int64_t(panels_.size()) * (layer.rows | 1) * kVectorBytes;
    if (bytes <= kMaxPackedBytes) packed_ = buffer_.reserve(bytes / sizeof(S));
  }

  // Projects `count` channels of a group. Returns their largest norm from before.
  LK_SINGLE_INSTANCE double project(int64_t group, int64_t channel, int64_t count) {
    weight_ = static_cast<T*>(layer_.weight) + group * layer_.rows * layer_.width();
    const int64_t taps = layer_.taps, bundles = ceil_div(count, lanes);
    for (int64_t i = 0; i < bundles * taps; ++i) {
      const int64_t bundle = i / taps;
      const int64_t remaining =
          layer_.channels_last ? count - bundle * lanes : count * taps - i * lanes;
      panels_[i].count = int(std::clamp<int64_t>(remaining, 0, lanes));
      panels_[i].offset = layer_.channels_last
                              ? i % taps * layer_.channels + channel + bundle * lanes
                              : channel * taps + i * lanes;
      panels_[i].threshold.high = panels_[i].threshold.low = V{};
      panels_[i].packed = packed_ ? packed_ + i * (layer_.rows | 1) * lanes : nullptr;
    }
    const std::span strip(panels_.data(), bundles * taps);
    if (packed_) pack_strip(strip);
    Largest largest;
    bool is_changed = has_low_ = false;
    for (int64_t bundle = 0; bundle < bundles; ++bundle) {
      is_changed |= search_bundle(bundle * taps, largest);
    }
    if (is_changed) has_low_ ? shrink_strip<true>(strip) : shrink_strip<false>(strip);
    return largest.get();
  }

 private:
  struct Panel {
    Threshold<V> threshold;
    V factor;
    int64_t offset;
    int count;  // The number of lanes that are columns of this strip.
    S* packed;
  };
  // Half a bundle's lines that share a threshold: one pattern of each channel, or all of them.
  struct Unit {
    Doubles threshold, step, norm;
    Doubles raising_threshold;  // The threshold that raises the largest line to the cap.
  };
  struct ColumnTotals {
    double sums[lanes];
    S counts[lanes];
  };

  // Calls f(panel, row, values, address, count) for each row of each panel. Blocks of rows keep the
  // accesses sequential.
  template <class F>
  LK_INLINE void visit_strip(std::span<Panel> strip, F f) const {
    constexpr int block = 4;
    const int64_t pitch = layer_.width();
    const int64_t ahead =
        pitch * std::clamp<int64_t>(4096 / (strip.size() * kVectorBytes), block, 16);
    const auto visit_rows = [=, weight = weight_, end = end_](int, int64_t first, int64_t last) {
      for (; first < last; first += block) {
        for (const Panel& shared : strip) {
          const Panel panel = shared;  // A copy cannot alias the stores.
          T* const at = weight + first * pitch + panel.offset;
          if (panel.count == lanes && first + block <= last) {
            // All loads come first: one would wait for a store that is a multiple of 4 KiB away.
            V values[block];
            LK_UNROLL
            for (int row = 0; row < block; ++row) {
              __builtin_prefetch(at + row * pitch + ahead + lanes - 1);
              values[row] = load(at + row * pitch);
            }
            LK_UNROLL
            for (int row = 0; row < block; ++row)
              f(panel, first + row, values[row], at + row * pitch, lanes);
          } else if (panel.count != 0) {
            const Tail<T> tail(panel.count, end);
            for (int row = 0; row < min_int64(block, last - first); ++row) {
              f(panel, first + row, tail(at + row * pitch), at + row * pitch, panel.count);
            }
          }
        }
      }
    };
    parallel_runs(layer_.rows > kPiece ? threads_ : 1, layer_.rows, visit_rows);
  }

  void pack_strip(std::span<Panel> strip) const {
    visit_strip(strip, [](const Panel& panel, int64_t row, V values, T*, int) {
      store(panel.packed + row * lanes, values);
    });
  }

  template <bool has_low>
  void shrink_strip(std::span<Panel> strip) const {
    visit_strip(strip, [](const Panel& panel, int64_t, V values, T* at,
                          int count) __attribute__((always_inline)) {
      const V shrunk = shrink(values, panel.threshold, panel.factor, has_low);
      count == lanes ? store(at, shrunk) : store_partial(at, shrunk, count);
    });
  }

  LK_INLINE Totals<S> sum_panel(const Panel& panel, Pass pass) const {
    if (panel.count == 0) return {};
    if (packed_) {
      const Contiguous<S> at{panel.packed};
      return layer_.rows > kPiece
                 ? sum_vectors<S>(at, 0, layer_.rows, pass, panel.threshold, threads_)
                 : sum_piece<S>(at, 0, layer_.rows, pass, panel.threshold);
    }
    const auto at = [tail = Tail<T>(panel.count, end_), from = weight_ + panel.offset,
                     pitch = layer_.width()](int64_t row) { return tail(from + row * pitch); };
    return sum_vectors<S>(at, 0, layer_.rows, pass, panel.threshold, threads_);
  }

  // Leaves the totals of each tap in `totals_`, with a lane for each channel.
  LK_INLINE void sum_bundle(const Panel* panels, Pass pass) {
    const bool transposes = layer_.taps > 1 && !layer_.channels_last;
    for (int i = 0, tap = 0, channel = 0; i < layer_.taps; ++i) {
      const Totals<S> totals = sum_panel(panels[i], pass);
      ColumnTotals columns;
      ColumnTotals& target = transposes ? columns : totals_[i];
      for (int half = 0; half < kHalves; ++half) {
        store(target.sums + half * kLanes<double>, totals.sums[half]);
      }
      store(target.counts, totals.get_counts());
      for (int lane = 0; transposes && lane < lanes; ++lane) {
        totals_[tap].sums[channel] = columns.sums[lane];
        totals_[tap].counts[channel] = columns.counts[lane];
        if (++tap == layer_.taps) tap = 0, ++channel;
      }
    }
  }

  // Sets each unit's norm and step.
  LK_INLINE void update_units() {
    for (Unit& unit : units_) {
      unit.step = unit.norm = Doubles{};
      unit.raising_threshold = Doubles{} - HUGE_VAL;
    }
    for (int pattern = 0; pattern < layer_.patterns; ++pattern) {
      Doubles sums[kHalves] = {}, counts[kHalves] = {};
      for (int i = 0; i < layer_.pattern_length; ++i) {
        const TapCount use = layer_.get_tap(pattern, i);
        const ColumnTotals& totals = totals_[use.tap];
        Totals<S>::for_each_half(load(totals.counts), [&](int half, Doubles part) {
          sums[half] += load(totals.sums + half * kLanes<double>) * double(use.count);
          counts[half] += part * double(use.count);
        });
      }
      for (int half = 0; half < kHalves; ++half) {
        Unit& unit = units_[kHalves * (layer_.disjoint_patterns ? pattern : 0) + half];
        const Doubles norm = sums[half];
        unit.norm = unit.norm != unit.norm ? unit.norm : maximum(unit.norm, norm);
        const Doubles step =
            compute_threshold_step<S>(norm, counts[half], unit.threshold, layer_.cap);
        unit.step = maximum(unit.step, step);
        if (!layer_.equality) continue;
        unit.raising_threshold =
            maximum(unit.raising_threshold,
                    compute_raising_threshold<S>(norm, layer_.count_terms(pattern), layer_.cap));
      }
    }
  }

  // Calls set(panel, lane, value) with each column's unit's `field`.
  template <class Set>
  LK_INLINE void scatter_units(Panel* panels, Doubles Unit::* field, Set set) const {
    for (int channel = 0, column = 0; channel < lanes; ++channel) {
      for (int tap = 0; tap < layer_.taps; ++tap, ++column) {
        const Unit& unit = units_[kHalves * unit_of_tap_[tap] + channel / kLanes<double>];
        const double value = (unit.*field)[channel % kLanes<double>];
        layer_.channels_last ? set(panels[tap], channel, value)
                             : set(panels[column / lanes], column % lanes, value);
      }
    }
  }

  // Sets the thresholds and factors of a bundle's panels. Returns whether they change any element.
  LK_INLINE bool search_bundle(int64_t first_panel, Largest& largest) {
    Panel* const panels = &panels_[first_panel];
    for (Unit& unit : units_) unit.threshold = Doubles{};
    bool has_low = false;
    const auto set_threshold = [&](Panel& panel, int lane, double threshold) {
      const auto [high, low] = Threshold<S>::split(threshold);
      panel.threshold.high[lane] = high;
      panel.threshold.low[lane] = low;
      has_low |= low != 0;
    };
    for (bool is_first = true;; is_first = false) {
      sum_bundle(panels, select_pass(false, !is_first, has_low));
      update_units();
      unsigned active = 0;
      for (Unit& unit : units_) {
        if (is_first) largest.add(unit.norm);
        unit.threshold += unit.step;
        active |= mask_positive(unit.step);
      }
      if (active == 0) break;
      scatter_units(panels, &Unit::threshold, set_threshold);
    }
    const double floor = get_norm_floor(layer_);
    unsigned changed = 0, raised = 0;
    for (Unit& unit : units_) {
      unit.threshold = (needs_raising(unit.norm, floor) & (unit.threshold == 0))
                           ? unit.raising_threshold
                           : unit.threshold;
      unit.step = compute_line_factor<S>(unit.norm, unit.threshold, layer_.cap, floor);
      raised |= mask_positive(-unit.threshold);
      changed |= raised | mask_positive(unit.threshold + (1 - unit.step));
    }
    if (raised != 0) scatter_units(panels, &Unit::threshold, set_threshold);
    has_low_ |= has_low || raised != 0;
    scatter_units(panels, &Unit::step,
                  [](Panel& panel, int lane, double factor) { panel.factor[lane] = S(factor); });
    return changed != 0;
  }

  const Layer layer_;
  const T* end_;
  T* weight_ = nullptr;   // The current group's weight.
  bool has_low_ = false;  // Whether a threshold in the current strip has a low part or is negative.
  int threads_;
  std::vector<Panel> panels_;
  std::vector<ColumnTotals> totals_;
  std::vector<Unit> units_;
  std::vector<int> unit_of_tap_;
  Buffer<S> buffer_;
  S* packed_ = nullptr;
};

}  // namespace lipkern::LK_ISA
