// z = W^T (W x) for a plain matrix, which is bound by reading W.
//
// The work is cut into parts by shape alone, and the parts are added in order, so the result does
// not depend on the threads.
#pragma once

#include "buffer.h"
#include "parallel.h"
#include "products.h"
#include "tail.h"

namespace lipkern::LK_ISA {

template <class T>
class Dense {
  using S = Compute<T>;
  using V = Vector<S>;
  using Vector4 = typename VectorOf<S, 4>::type;
  static constexpr int kLanesOfS = kLanes<S>;
  static constexpr int64_t kMaxParts = 16, kPartSize = 1 << 18;
  static constexpr int64_t kStrip = 2048;  // Elements of x or z that stay in the L1 cache.

 public:
  void bind(const Matrix<T>& matrix, int threads) {
    w_ = matrix;
    threads_ = threads;
  }

  // x and z are padded to a whole vector, where x must be finite and z gets zeros.
  void apply(const S* x, S* z, S unscale) {
    w_.rows < 32 && w_.width > 4 * kStrip ? apply_by_columns(x, z, unscale)
                                          : apply_by_rows(x, z, unscale);
  }

 private:
  // Four rows, `stride` elements apart. A remainder row is repeated four times, scaled by 1/4.
  struct RowBlock {
    const T* first;
    int64_t stride;

    LK_INLINE const T* row(int r) const { return first + r * stride; }
  };

  // Over the columns [begin, end): sets `products` to those of x with the rows `dot_block`, and
  // adds y times the rows `update_block` to z. Doing both at once overlaps loads with arithmetic.
  template <bool dot, bool accumulate>
  static LK_INLINE void process_columns(const RowBlock& dot_block, const S* x, Vector4& products,
                                        const RowBlock& update_block, const Vector4& y, S* z,
                                        int64_t begin, int64_t end, const Tail<T>& tail) {
    V sums[4] = {};
    const S y0 = y[0], y1 = y[1], y2 = y[2], y3 = y[3];
    const auto step = [&](int64_t k, const auto& read) __attribute__((always_inline)) {
      if constexpr (dot) {
        const V values = pin_to_register(load(x + k));
        LK_UNROLL
        for (int r = 0; r < 4; ++r) sums[r] += read(dot_block.row(r) + k) * values;
      }
      if constexpr (accumulate) {
        const auto at = [&](int r) { return read(update_block.row(r) + k); };
        store(z + k, load(z + k) + ((at(0) * y0 + at(1) * y1) + (at(2) * y2 + at(3) * y3)));
      }
    };
    int64_t k = begin;
    for (; k + kLanesOfS <= end; k += kLanesOfS) step(k, [](const T* from) { return load(from); });
    if (k < end && tail.is_inside(dot_block.row(3) + k)) {
      step(k, [&](const T* from) { return tail.load_inside(from); });
    } else if (k < end) {
      step(k, tail);
    }
    if constexpr (dot && sizeof(S) == 4) {
      products = add_lanes(sums[0], sums[1], sums[2], sums[3]);
    } else if constexpr (dot) {
      for (int r = 0; r < 4; ++r) products[r] = add_lanes(sums[r]);
    }
  }

  Tail<T> get_tail() const { return {int(w_.width % kLanesOfS), w_.data + w_.rows * w_.width}; }
  int64_t get_padded_width() const { return ceil_div(w_.width, kLanesOfS) * kLanesOfS; }

  // Each row is used for both products while it is in cache.
  void apply_by_rows(const S* x, S* z, S unscale) {
    const int64_t target_parts = min_int64(w_.rows * w_.width / kPartSize, w_.rows / 32);
    const int64_t parts = std::clamp<int64_t>(target_parts, 1, kMaxParts),
                  pitch = get_pitch<S>(w_.width);
    S* const partials = partials_.reserve((parts - 1) * pitch);
    parallel_runs(threads_, parts, [&](int, int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        add_rows(w_.rows * part / parts, w_.rows * (part + 1) / parts, x,
                 part ? partials + (part - 1) * pitch : z, unscale);
      }
    });
    for (int64_t part = 1; part < parts; ++part) {
      add(z, partials + (part - 1) * pitch, get_padded_width());
    }
  }

  void add_rows(int64_t row_begin, int64_t row_end, const S* x, S* z, S unscale) const {
    const Tail<T> last = get_tail();
    const int64_t width = w_.width, quarter = (row_end - row_begin) / 4;
    const T* const first = w_.data + row_begin * width;
    std::fill_n(z, get_padded_width(), S{0});
    // Each row of a RowBlock traverses a quarter of the range, giving four sequential streams.
    if (quarter) add_blocks({first, quarter * width}, quarter, x, z, unscale, unscale, last);
    if (const int64_t remainder = (row_end - row_begin) % 4)
      add_blocks({first + 4 * quarter * width, 0}, remainder, x, z, unscale, unscale / 4, last);
  }

  // Adds `count` RowBlocks, each a row after the one before.
  LK_SINGLE_INSTANCE void add_blocks(RowBlock update_block, int64_t count, const S* x, S* z,
                                     S unscale, S factor, const Tail<T> last) const {
    const int64_t width = w_.width;
    Vector4 products, y = {};
    process_columns<true, false>(update_block, x, products, update_block, y, z, 0, width, last);
    for (; y = products * unscale * factor, --count > 0; update_block.first += width) {
      process_columns<true, true>({update_block.first + width, update_block.stride}, x, products,
                                  update_block, y, z, 0, width, last);
    }
    process_columns<false, true>(update_block, x, products, update_block, y, z, 0, width, last);
  }

  // With few and long rows, it is x and z that should stay in cache.
  void apply_by_columns(const S* x, S* z, S unscale) {
    const int64_t strips = ceil_div(w_.width, kStrip), full_blocks = w_.rows / 4,
                  block_count = full_blocks + w_.rows % 4;
    Vector4* const products =
        reinterpret_cast<Vector4*>(partials_.reserve(strips * block_count * 4));
    const Tail<T> last = get_tail();
    const auto for_each_strip = [&](auto f) {
      parallel_runs(threads_, strips, [&](int, int64_t first, int64_t end) {
        for (int64_t s = first; s < end; ++s) {
          for (int64_t i = 0; i < block_count; ++i) {
            const RowBlock q = i < full_blocks
                                   ? RowBlock{w_.data + 4 * i * w_.width, w_.width}
                                   : RowBlock{w_.data + (3 * full_blocks + i) * w_.width, 0};
            f(s, i, q, s * kStrip, min_int64((s + 1) * kStrip, w_.width));
          }
        }
      });
    };
    for_each_strip([&](int64_t s, int64_t i, const RowBlock& q, int64_t begin, int64_t end) {
      process_columns<true, false>(q, x, products[s * block_count + i], q, Vector4{}, z, begin, end,
                                   last);
    });
    for (int64_t i = 0; i < block_count; ++i) {
      for (int r = 0; r < 4; ++r) {
        double total = 0;
        for (int64_t s = 0; s < strips; ++s) total += products[s * block_count + i][r];
        products[i][r] = S(total) * unscale * (i < full_blocks ? unscale : unscale / 4);
      }
    }
    for_each_strip([&](int64_t, int64_t i, const RowBlock& q, int64_t begin, int64_t end) {
      if (i == 0) std::fill(z + begin, z + min_int64(begin + kStrip, get_padded_width()), S{0});
      Vector4 unused;
      process_columns<false, true>(q, x, unused, q, products[i], z, begin, end, last);
    });
  }

  Matrix<T> w_;
  int threads_;
  Buffer<S> partials_;
};

}  // namespace lipkern::LK_ISA
