// The launches of a projection around its pass over the tiles, which a step can take in its place.
#pragma once

#include "tile.h"

namespace lipkern::cuda {

// The stages of a projection, in order. Each is one launch for all layers.
enum Stage { kTiles, kChunks, kLongLines, kFinish, kStages };

struct LayerTable {
  Projection projection;
  LayerTask* tasks;
  uint32_t* first_blocks;  // [stage][layer]
  int count;

  // Returns the layer that this block works on, and makes `block` an index within that layer.
  __device__ __forceinline__ int find_layer(Stage stage, uint32_t& block) const {
    const uint32_t* const firsts = first_blocks + stage * count;
    const int layer = find_owner(block, count, [=](int i) { return firsts[i]; });
    block -= firsts[layer];
    return layer;
  }
};

// Launches the projection of layers of one dtype.
class ProjectionLauncher {
 public:
  // Launches the kernel that writes the table.
  ProjectionLauncher(const Context&, const std::vector<Layer>&, const Projection&);

  const LayerTable& get_table() const { return table_; }
  int64_t count_tiles(int layer) const { return tile_counts_[layer]; }
  int get_shared_bytes() const { return shared_bytes_; }
  // A large tile leaves room for few blocks on an SM, so each has more threads.
  int get_threads() const { return shared_bytes_ > kDefaultSharedBytes ? kMaxThreads : kThreads; }

  // `is_fused` means that a step has summed the tiles, and has projected those with whole lines.
  void launch(bool is_fused) const;

 private:
  const Context& context_;
  LayerTable table_{};
  Dtype dtype_ = Dtype::float32;
  std::vector<int64_t> tile_counts_;
  int64_t blocks_[kStages] = {};
  int shared_bytes_ = 0;
};

}  // namespace lipkern::cuda
