// The matrix product over overlapping rows of streams that carry their tails. No tile crosses a
// frame, so streaming gives the same bits as offline. Part of kernels.h.

// From here on a frame has enough rows to repay reading the weights for it alone.
constexpr int kDenseRows = 64;

class ProductKernel : public PackedKernel {
 public:
  ProductKernel(const Plan& plan, const Product& op, ThreadPool& pool)
      : PackedKernel(op, choose_form(op, plan.frame_values[op.input] / (op.stride * op.channels)),
                     pool),
        rows_(plan.frame_values[op.input] / step_),
        window_(form_.rows * step_ + op.history() * op.channels) {
    tail_values = op.history() * op.channels;
    workspace_values = sums_values() + operand_values() + 2 * window_ + kSlack;
    if (rows_ >= kDenseRows) reach = static_cast<double>(window_) / (rows_ * step_);
  }

  void run(const Pass& pass) const override {
    share_out(pass, pass.frames * (rows_ / form_.rows), kBlockTiles, kRows,
              [&](const Task& task, float* workspace) { run_task(pass, task, workspace); });
  }

 private:
  static const CompiledForm& choose_form(const Product& op, int rows) {
    for (const CompiledForm* form :
         {&kCompiled<kF8x3>, &kCompiled<kF4x3>, &kCompiled<kF8x2>, &kCompiled<kF4x2>,
          &kCompiled<kF2x3>, &kCompiled<kF2x2>, &kCompiled<kStrassen>}) {
      if (rows % form->rows == 0 && op.dilation == 1 && suits(*form, op)) return *form;
    }
    return kCompiled<kDirect>;
  }

  // The input window of a run's tile; copied to `spare` if it reaches back before the run.
  const float* window_of(const float* input, const Run& run, int tile, float* spare) const {
    const float* rows = input + int64_t{run.first} * rows_ * step_;
    const int64_t missing = tail_values - int64_t{tile} * form_.rows * step_;
    if (missing <= 0) return rows - missing;
    if (run.tails) {
      std::copy_n(run.tails + tail_offset + tail_values - missing, missing, spare);
    } else {
      for (int i = 0; i < missing; ++i) spare[i] = op_.replicate ? rows[i % op_.channels] : 0;
    }
    std::copy_n(rows, window_ - missing, spare + missing);
    return spare;
  }

  void pack_operands(const Pass& pass, int first, int tiles, bool keep_tails, float* operands,
                     float* spare) const {
    const int frame_tiles = rows_ / form_.rows;
    const Run* run = &pass.run_of(first / frame_tiles);
    for (int t = 0, tile = first - run->first * frame_tiles; t < tiles; ++t, ++tile) {
      if (tile == run->frames * frame_tiles) ++run, tile = 0;
      const float* window = window_of(pass.buffer(op_.input), *run, tile, spare);
      if (keep_tails && tile == run->frames * frame_tiles - 1) {
        std::copy_n(window + window_ - tail_values, tail_values, run->next_tails + tail_offset);
      }
      pack_tile(window, t, tiles, operands, spare + window_);
    }
  }

  // The direct form needs no copy of rows that neither read nor leave a tail.
  bool readable_in_place(const Pass& pass, int first, int tiles) const {
    if (form_.products > 1 || op_.dilation > 1) return false;
    const Run& run = pass.run_of(first / rows_);
    return tail_values == 0 || (int64_t{first - run.first * rows_} * step_ >= tail_values &&
                                first + tiles < (run.first + run.frames) * rows_);
  }

  void run_task(const Pass& pass, const Task& task, float* workspace) const {
    const int first = task.first, tiles = task.count;
    float* sums = workspace;
    float* operands = sums + sums_values();
    Operands a = packed(operands, tiles);
    if (readable_in_place(pass, first, tiles)) {
      a = in_place(pass.buffer(op_.input) + int64_t{first} * step_ - tail_values);
    } else {
      pack_operands(pass, first, tiles, task.first_group == 0, operands,
                    operands + operand_values());
    }
    for (int group = task.first_group; group < task.end_group; ++group) {
      multiply_group(a, tiles, group, sums);
      write_group(pass, first, tiles, group, sums);
    }
  }

  void write_group(const Pass& pass, int first, int tiles, int group, const float* sums) const {
    const int columns = group_columns(group);
    if (form_.products == 1) return write_rows(pass, sums, columns, first, tiles, 1, group, 0);

    constexpr int kBatchBlocks = 48;  // output blocks between transform and epilogue: 12 kB of L1
    alignas(64) float blocks[kBatchBlocks * kGroup];
    const int tile_blocks = form_.rows * form_.splits, batch = kBatchBlocks / tile_blocks;
    for (int t0 = 0; t0 < tiles; t0 += batch) {
      const int count = std::min(batch, tiles - t0);
      for (int t = 0; t < count; ++t) {
        form_.to_outputs(sums + (t0 + t) * columns, kSumsStride, columns,
                         blocks + t * tile_blocks * columns);
      }
      for (int split = 0; split < form_.splits; ++split) {
        write_rows(pass, blocks + split * columns, form_.splits * columns,
                   int64_t{first + t0} * form_.rows, count * form_.rows, 1, group, split);
      }
    }
  }

  const int rows_;    // output rows a frame
  const int window_;  // input values that a tile reads
};
