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

// Four rows, `stride` elements apart. A remainder row is repeated four times, scaled by 1/4.
template <class T>
struct RowBlock {
  const T* first;
  int64_t stride;

  LK_INLINE const T* row(int r) const { return first + r * stride; }
};

template <class S>
using Vector4 = typename VectorOf<S, 4>::type;

// Sets `products` to those of x with the rows `dot_block`, and adds y times the rows `update_block`
// to z. Doing both at once overlaps loads with arithmetic.
template <bool dot, bool accumulate, class T, class S>
LK_INLINE void process_columns(const RowBlock<T>& dot_block, const S* x, Vector4<S>& products,
                               const RowBlock<T>& update_block, const Vector4<S>& y, S* z,
                               int64_t width, const Tail<T>& tail) {
  Vector<S> sums[4] = {};
  const S y0 = y[0], y1 = y[1], y2 = y[2], y3 = y[3];
  const auto step = [&](int64_t k, const auto& read) __attribute__((always_inline)) {
    if constexpr (dot) {
      const Vector<S> values = pin_to_register(load(x + k));
      LK_UNROLL
      for (int r = 0; r < 4; ++r) sums[r] += read(dot_block.row(r) + k) * values;
    }
    if constexpr (accumulate) {
      const auto at = [&](int r) { return read(update_block.row(r) + k); };
      store(z + k, load(z + k) + ((at(0) * y0 + at(1) * y1) + (at(2) * y2 + at(3) * y3)));
    }
  };
  int64_t k = 0;
  for (; k + kLanes<S> <= width; k += kLanes<S>) step(k, [](const T* from) { return load(from); });
  if (k < width && tail.is_inside(dot_block.row(3) + k)) {
    step(k, [&](const T* from) { return tail.load_inside(from); });
  } else if (k < width) {
    step(k, tail);
  }
  if constexpr (dot && sizeof(S) == 4) {
    products = add_lanes(sums[0], sums[1], sums[2], sums[3]);
  } else if constexpr (dot) {
    for (int r = 0; r < 4; ++r) products[r] = add_lanes(sums[r]);
  }
}

// Adds the terms of `count` RowBlocks to z. Each starts one row after the one before.
template <class T, class S>
LK_SINGLE_INSTANCE void add_row_blocks(RowBlock<T> block, int64_t count, int64_t width, const S* x,
                                       S* z, S unscale, S factor, const Tail<T> tail) {
  if (count == 0) return;
  Vector4<S> products, y = {};
  process_columns<true, false>(block, x, products, block, y, z, width, tail);
  for (; y = products * unscale * factor, --count > 0; block.first += width) {
    process_columns<true, true>({block.first + width, block.stride}, x, products, block, y, z,
                                width, tail);
  }
  process_columns<false, true>(block, x, products, block, y, z, width, tail);
}

// The number of elements of x or z that stay in the L1 cache.
constexpr int64_t kDenseStrip = 2048;

// A matrix with few and long rows is cut into strips of columns, which threads can share.
template <class T, class S>
void apply_wide_gram(const Matrix<T>& w, const S* x, S* z, S unscale, int threads,
                     Buffer<S>& scratch) {
  const int64_t strips = ceil_div(w.width, kDenseStrip);
  S* const products = scratch.reserve(strips * w.rows);
  parallel_runs(threads, strips, [&](int, int64_t first, int64_t last) {
    for (int64_t s = first; s < last; ++s) {
      S y[kMaxBand * kMaxPixels];
      dot_rows(w.get_strip(s * kDenseStrip, kDenseStrip), x + s * kDenseStrip, 0, 1, y);
      for (int64_t r = 0; r < w.rows; ++r) products[s * w.rows + r] = y[r * kMaxPixels];
    }
  });
  S y[kMaxBand * kMaxPixels];
  for (int64_t r = 0; r < w.rows; ++r) {
    double total = 0;
    for (int64_t s = 0; s < strips; ++s) total += products[s * w.rows + r];
    y[r * kMaxPixels] = S(total) * unscale * unscale;
  }
  parallel_runs(threads, strips, [&](int, int64_t first, int64_t last) {
    for (int64_t k = first * kDenseStrip; k < last * kDenseStrip; k += kDenseStrip) {
      // A band has few enough rows for the hardware to prefetch each as a stream.
      for (int64_t top = 0; top < w.rows; top += 6) {
        accumulate_rows(w.get_strip(k, kDenseStrip).get_band(top, 6), y + top * kMaxPixels, z + k,
                        0, 1, top == 0);
      }
    }
  });
}

// x and z are padded to a whole vector, where x must be finite and z may be overwritten.
template <class T, class S>
void apply_dense_gram(const Matrix<T>& w, const S* x, S* z, S unscale, int threads,
                      Buffer<S>& scratch) {
  constexpr int64_t max_parts = 16, min_part_size = 1 << 18, min_part_rows = 32;
  if (w.rows < min_part_rows && w.width > 4 * kDenseStrip) {
    return apply_wide_gram(w, x, z, unscale, threads, scratch);
  }
  const int64_t width = w.width, padded_width = ceil_div(width, kLanes<S>) * kLanes<S>;
  const int64_t parts = std::clamp<int64_t>(
      min_int64(w.rows * width / min_part_size, w.rows / min_part_rows), 1, max_parts);
  const int64_t pitch = get_pitch<S>(width);
  S* const partials = scratch.reserve((parts - 1) * pitch);
  const Tail<T> tail(int(width % kLanes<S>), w.data + w.rows * width);
  parallel_runs(threads, parts, [&](int, int64_t first, int64_t last) {
    for (int64_t part = first; part < last; ++part) {
      const int64_t top = w.rows * part / parts, rows = w.rows * (part + 1) / parts - top;
      S* const sums = part ? partials + (part - 1) * pitch : z;
      std::fill_n(sums, padded_width, S{0});
      // Each row of a RowBlock traverses a quarter of the part, giving four sequential streams.
      add_row_blocks<T>({w.data + top * width, rows / 4 * width}, rows / 4, width, x, sums, unscale,
                        unscale, tail);
      add_row_blocks<T>({w.data + (top + rows / 4 * 4) * width, 0}, rows % 4, width, x, sums,
                        unscale, unscale / 4, tail);
    }
  });
  for (int64_t part = 1; part < parts; ++part) add(z, partials + (part - 1) * pitch, padded_width);
}

}  // namespace lipkern::LK_ISA
