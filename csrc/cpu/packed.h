// A Product's weights packed in a form, and the work that needs no knowledge of where its rows lie.
// Part of kernels.h.
//
// A task takes a block of tiles and a range of columns. It turns the tiles' input windows into the
// form's operands, then for each group of columns runs every product and the epilogue.

// Sums restart every kDepth terms on every instruction set, which fixes their rounding.
constexpr int kDepth = 256;
// A block's operands for one product (60 kB) and its sums for a group (up to 138 kB) stay in L2.
constexpr int kBlockTiles = 60, kGroup = 64;
// Up to this many tiles, reading the weights takes longer than using them.
constexpr int kLiveTiles = 2;

// Rows that a task will soon touch. Where the weights stay in cache, the inner loop fetches these.
class Wanted {
 public:
  void add(const float* values, int64_t count) { parts_[count_++] = {values, values + count}; }

  // Points the fetches of a panel of `rows` rows at the next values, if any are left.
  void serve(Tile& tile, int rows) {
    if (next_ == count_) return;
    auto& [from, end] = parts_[next_];
    tile.ahead = from, tile.ahead_stride = 16;
    from += ceil_div(rows, kRows) * (tile.depth / 4 * kFetches * 16);
    next_ += from >= end;
  }

 private:
  std::pair<const float*, const float*> parts_[3];
  int count_ = 0, next_ = 0;
};

class PackedKernel : public Kernel {
 protected:
  PackedKernel(const Product& op, const CompiledForm& form, ThreadPool& pool)
      : op_(op),
        step_(op.stride * op.channels),
        form_(form),
        depth_(op.taps * op.channels * form_.splits / form_.weight_blocks),
        width_(op.width / form_.splits),
        padded_width_(round_up(width_, kLanes)),
        groups_(ceil_div(width_, kGroup)),
        operand_row_(std::min<int>(kDepth, round_up(depth_, 16))),
        weights_(int64_t{form_.products} * depth_ * padded_width_),
        bias_(copy_with_slack(op.bias, op.bias ? op.width : 0)),
        finish_(choose_epilogue(op.activation)) {
    pool.run(groups_, [this](int group, int) {
      for (int j = 0; j < form_.products; ++j) {
        if (!form_.derived_flags()[j]) pack_weights(group, j);
      }
      form_.derive(weights_of(group, 0), int64_t{depth_} * group_columns(group));
    });
  }

  struct Task {
    int first, count;  // units of rows
    int first_group, end_group;
  };

  // Whole rounds of equal tasks: by rows where there are enough, and then by columns. A task has
  // `most` units at most, in whole bands.
  template <class RunTask>
  void share_out(const Pass& pass, int units, int most, int band, const RunTask& run_task) const {
    const int threads = pass.threads();
    int blocks = ceil_div(units, most);
    if (blocks > threads) blocks = round_up(blocks, threads);
    const int ranges = std::min<int>(groups_, threads / std::gcd(blocks, threads));
    const int64_t bands = ceil_div(units, band);
    const auto start = [&](int block) {
      return std::min<int>(units, bands * block / blocks * band);
    };
    pass.for_each(blocks * ranges, [&](int index, float* workspace) {
      const int block = index / ranges, range = index % ranges;
      const Task task{start(block), start(block + 1) - start(block), groups_ * range / ranges,
                      groups_ * (range + 1) / ranges};
      if (task.count > 0) run_task(task, workspace);
    });
  }

  // The odd cache line keeps the products' rows out of each other's cache sets.
  static constexpr int64_t kSumsStride = kBlockTiles * kGroup + 16;
  int64_t operand_stride() const { return kBlockTiles * round_up(depth_, operand_row_) + 16; }
  int64_t sums_values() const { return form_.products * kSumsStride; }
  int64_t operand_values() const { return form_.products * operand_stride(); }
  int group_columns(int group) const { return std::min(kGroup, padded_width_ - group * kGroup); }

  // Packed operands lie as [product, block of depth, tile, operand_row_]. The direct form can also
  // read its rows in place, where each holds its whole depth.
  struct Operands {
    const float* data;
    int64_t tile_stride, depth_stride;
  };
  Operands packed(const float* operands, int tiles) const {
    return {operands, operand_row_, tiles};
  }
  Operands in_place(const float* rows) const { return {rows, step_, 1}; }

  // Makes tile t of `tiles` from its window. `spare` has room for a row of weights.
  void pack_tile(const float* window, int t, int tiles, float* operands, float* spare) const {
    if (form_.products == 1 && op_.dilation > 1) {
      for (int tap = 0; tap < op_.taps; ++tap) {
        std::copy_n(window + tap * op_.dilation * op_.channels, op_.channels,
                    spare + tap * op_.channels);
      }
      window = spare;
    }
    for (int k0 = 0; k0 < depth_; k0 += kDepth) {
      form_.to_operands({window + k0, int64_t{step_} * op_.dilation, depth_},
                        std::min(kDepth, depth_ - k0), operands + k0 * tiles + t * operand_row_,
                        operand_stride());
    }
  }

  // Leaves sums as [product, tile, group_columns(group)], with products kSumsStride apart.
  void multiply_group(const Operands a, int tiles, int group, float* sums,
                      Wanted* wanted = nullptr) const {
    const int columns = group_columns(group);
    const bool live = tiles <= kLiveTiles && columns % kPanel == 0;
    for (int j = 0; j < (live ? 1 : form_.products); ++j) {
      const float* b = weights_of(group, j);
      for (int k0 = 0; k0 < depth_; k0 += kDepth) {
        const int depth = std::min(kDepth, depth_ - k0);
        const float* rows = a.data + j * operand_stride() + k0 * a.depth_stride;
        for (int n = 0, panel; n < columns; n += panel, b += depth * panel) {
          panel = std::min(kPanel, columns - n);
          float* c = sums + j * kSumsStride + n;
          if (live) {
            for (int t = 0; t < tiles; ++t) {
              form_.multiply({rows + t * a.tile_stride, operand_stride(), b, c + t * columns,
                              kSumsStride, depth, k0 > 0, nullptr, 0},
                             int64_t{depth_} * columns);
            }
          } else {
            Tile tile{rows, a.tile_stride, b, c, columns, depth, k0 > 0, b + depth * panel, 0};
            if (wanted) wanted->serve(tile, tiles);
            multiply_panel(tile, tiles, panel);
          }
        }
      }
    }
  }

  // Finishes `rows` rows of a group's columns, which go to every `spacing`-th row from `row` on.
  void write_rows(const Pass& pass, const float* from, int64_t stride, int64_t row, int rows,
                  int spacing, int group, int split) const {
    const int column = split * width_ + group * kGroup;
    const auto at = [&](int buffer) {
      return buffer == kNoBuffer ? nullptr : pass.buffers[buffer] + row * op_.width + column;
    };
    finish_({from, stride, bias_.data() + column, at(op_.residual), at(op_.output),
             at(op_.activated), int64_t{op_.width} * spacing, rows,
             std::min(kGroup, width_ - group * kGroup)});
  }

  const Product op_;
  const int step_;  // input values from one output row to the next
  const CompiledForm& form_;
  const int depth_, width_, padded_width_, groups_;  // of each of the form's products

 private:
  // Weights lie in the order of use: [group, product, block of depth, panel, depth, columns].
  float* weights_of(int group, int product) const {
    return weights_.data() +
           int64_t{depth_} * (group * kGroup * form_.products + product * group_columns(group));
  }

  void pack_weights(int group, int product) const {
    const int columns = group_columns(group);
    const int64_t row_values = op_.taps * op_.channels;
    for (int k0 = 0; k0 < depth_; k0 += kDepth) {
      const int depth = std::min(kDepth, depth_ - k0);
      for (int n = 0; n < std::min(columns, width_ - group * kGroup); ++n) {
        double combined[kDepth] = {};
        for (int block = 0; block < form_.weight_blocks; ++block) {
          const double factor = form_.weight[product][block];
          if (factor == 0) continue;
          const int row = block % form_.splits * width_ + group * kGroup + n;
          const float* from = op_.weight + row * row_values + block / form_.splits * depth_ + k0;
          for (int k = 0; k < depth; ++k) combined[k] += factor * from[k];
        }
        const int panel = n / kPanel * kPanel, stride = std::min(kPanel, columns - panel);
        float* to = weights_of(group, product) + k0 * columns + panel * depth + n - panel;
        for (int k = 0; k < depth; ++k) to[k * stride] = static_cast<float>(combined[k]);
      }
    }
  }

  const int operand_row_;
  const Floats weights_;
  const std::vector<float> bias_;
  void (*const finish_)(const Epilogue&);
};
