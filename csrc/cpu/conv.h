// The matrix product over overlapping rows of whole streams, padded at both ends. Part of
// kernels.h.
//
// A stream's output is cut into spans from its first row on; the last may be ragged. A span is one
// tile or, in a dilated Winograd conv, `dilation` tiles whose rows interleave.

// Up to this many weights stay in or near L2 from one task to the next.
constexpr int kCachedWeights = 300000;

class ConvKernel : public PackedKernel {
 public:
  ConvKernel(const Plan& plan, const Conv& op, ThreadPool& pool)
      : PackedKernel(op, choose_form(op), pool),
        before_(op.before),
        reflect_(op.reflect),
        prologue_(op.prologue, op.channels),
        rows_(plan.frame_values[op.input] / step_),
        span_tiles_(form_.products > 1 ? op.dilation : 1),
        span_rows_(form_.rows * span_tiles_),
        band_(std::lcm(kRows, span_tiles_) / span_tiles_),
        block_(kBlockTiles / (band_ * span_tiles_) * band_),
        window_values_(round_up(int64_t{window_rows(block_)} * op.channels + kSlack, 16)) {
    workspace_values = sums_values() + operand_values() + window_values_ +
                       std::max<int64_t>(prologue_.spare_values(), depth_);
  }

  void run(const Pass& pass) const override {
    std::vector<int> starts = {0};  // each run's first span
    for (const Run& run : pass.runs) {
      starts.push_back(starts.back() + ceil_div(run.frames * rows_, span_rows_));
    }
    share_out(pass, starts.back(), block_, band_,
              [&](const Task& task, float* workspace) { run_task(pass, starts, task, workspace); });
  }

 private:
  // The spans that a task has of one run.
  struct Section {
    const Run* run;
    int first_row, spans;  // the row counts from the run's start
    int first_tile;        // among the task's
  };

  static const CompiledForm& choose_form(const Product& op) {
    for (const CompiledForm* form :
         {&kCompiled<kF6x7>, &kCompiled<kF8x3>, &kCompiled<kF8x2>, &kCompiled<kStrassen>}) {
      const bool interleaves =
          op.stride == 1 && form->splits == 1 && std::lcm(kRows, op.dilation) <= kBlockTiles;
      if ((op.dilation == 1 || interleaves) && suits(*form, op)) return *form;
    }
    return kCompiled<kDirect>;
  }

  int window_rows(int spans) const { return spans * span_rows_ * op_.stride + op_.history(); }

  // The padded rows of prologue(input) that a section reads; in `window` unless the input has them.
  const float* window_of(const Pass& pass, const Section& section, float* window) const {
    const int channels = op_.channels, length = section.run->frames * rows_ * op_.stride;
    const float* stream = pass.buffer(op_.input) + int64_t{section.run->first} * rows_ * step_;
    const int first = section.first_row * op_.stride - before_,
              end = first + window_rows(section.spans);
    if (prologue_.is_identity() && first >= 0 && end <= length)
      return stream + int64_t{first} * channels;

    const int mirror = std::max({length - 1, before_, op_.history() - before_});  // the last row
    for (int row = first, count; row < end; row += count) {
      float* to = window + int64_t{row - first} * channels;
      const int source = !reflect_ ? row : row > mirror ? 2 * mirror - row : std::abs(row);
      count = 0 <= row && row < length ? std::min(end, length) - row : 1;
      if (0 <= source && source < length) {
        prologue_.apply(stream, length, source, source + count, to, window + window_values_);
      } else {
        std::fill_n(to, channels, 0.0f);
      }
    }
    return window;
  }

  void run_task(const Pass& pass, const std::vector<int>& starts, const Task& task,
                float* workspace) const {
    Section sections[kBlockTiles];
    int count = 0;
    int run = std::upper_bound(starts.begin(), starts.end(), task.first) - starts.begin() - 1;
    for (int span = task.first, end = span + task.count; span < end; span = starts[++run]) {
      sections[count++] = {&pass.runs[run], (span - starts[run]) * span_rows_,
                           std::min(end, starts[run + 1]) - span,
                           (span - task.first) * span_tiles_};
    }

    const int tiles = task.count * span_tiles_;
    float *sums = workspace, *operands = sums + sums_values(),
          *window = operands + operand_values();
    Operands a = packed(operands, tiles);
    for (const Section& section : std::span(sections, count)) {
      const float* rows = window_of(pass, section, window);
      if (count == 1 && form_.products == 1 && op_.dilation == 1) {
        a = in_place(rows);
        break;
      }
      for (int t = 0; t < section.spans * span_tiles_; ++t) {
        pack_tile(rows + int64_t{row_of(t)} * step_, section.first_tile + t, tiles, operands,
                  window + window_values_);
      }
    }
    Wanted wanted = wanted_by(pass, sections[0], task.count);
    for (int group = task.first_group; group < task.end_group; ++group) {
      multiply_group(a, tiles, group, sums, &wanted);
      for (int i = 0; i < count; ++i) write_section(pass, sections[i], group, sums);
    }
  }

  // The task's residual and output, and the input of the task that most likely follows it.
  Wanted wanted_by(const Pass& pass, const Section& section, int spans) const {
    Wanted wanted;
    if (int64_t{form_.products} * depth_ * width_ > kCachedWeights) return wanted;
    const int64_t first = int64_t{section.run->first} * rows_ + section.first_row,
                  rows = spans * span_rows_;
    for (int buffer : {op_.residual, op_.output}) {
      if (buffer != kNoBuffer)
        wanted.add(pass.buffer(buffer) + first * op_.width, rows * op_.width);
    }
    wanted.add(pass.buffer(op_.input) + (first + rows) * step_, rows * step_);
    return wanted;
  }

  int row_of(int tile) const { return tile / span_tiles_ * span_rows_ + tile % span_tiles_; }

  void write_section(const Pass& pass, const Section& section, int group, const float* sums) const {
    const int columns = group_columns(group),
              left = section.run->frames * rows_ - section.first_row;
    const int64_t first = int64_t{section.run->first} * rows_ + section.first_row;
    sums += section.first_tile * columns;
    if (form_.products == 1)
      return write_rows(pass, sums, columns, first, section.spans, 1, group, 0);

    alignas(64) float blocks[kMaxTileRows * kGroup];
    for (int t = 0; t < section.spans * span_tiles_; ++t) {
      const int row = row_of(t);
      if (row >= left) break;
      const int rows = std::min(form_.rows, (left - row - 1) / span_tiles_ + 1);
      form_.to_outputs(sums + t * columns, kSumsStride, columns, blocks);
      for (int split = 0; split < form_.splits; ++split) {
        write_rows(pass, blocks + split * columns, form_.splits * columns, first + row, rows,
                   span_tiles_, group, split);
      }
    }
  }

  const int before_;
  const bool reflect_;
  const RowFunction prologue_;
  const int rows_;  // output rows a frame
  const int span_tiles_, span_rows_;
  const int band_, block_;  // spans that fill the inner loop's rows, and the most in a task
  const int64_t window_values_;
};
