// An LSTM's recurrence. Part of kernels.h.
//
// All the streams of a step advance together, so that a row of each shares one reading of the
// weights. The product is in the direct form, in which rows never mix.

static_assert(kGroup == 4 * kGateUnits, "a group of columns holds all four gates of its units");

class RecurrenceKernel : public PackedKernel {
 public:
  RecurrenceKernel(const Plan& plan, const Recurrence& op, ThreadPool& pool)
      : PackedKernel({.input = kNoBuffer,
                      .residual = op.residual,
                      .output = op.output,
                      .activated = kNoBuffer,
                      .channels = op.hidden,
                      .taps = 1,
                      .stride = 1,
                      .dilation = 1,
                      .width = op.width,
                      .activation = Activation::kNone,
                      .replicate = false,
                      .exact = false,
                      .weight = op.weight,
                      .bias = nullptr},
                     kCompiled<kDirect>, pool),
        gates_(op.gates),
        column_(op.column),
        reverse_(op.reverse),
        rows_(plan.frame_values[op.gates] / op.width),
        output_width_(plan.frame_values[op.output] / rows_),
        residual_width_(op.residual == kNoBuffer ? 0 : plan.frame_values[op.residual] / rows_),
        pitch_(op.width / 4 + 16) {
    workspace_values = sums_values();
  }

  void run(const Pass& pass) const override {
    std::vector<Run> runs(pass.runs.begin(), pass.runs.end());
    std::sort(runs.begin(), runs.end(), longer);  // so the streams still running come first
    const int64_t values = runs.size() * pitch_;
    const Floats state(3 * values);
    Step step{runs.data(), 0, state.data(), state.data() + values, state.data() + 2 * values};
    for (int running = runs.size(); running > 0; ++step.time, std::swap(step.before, step.after)) {
      const int tasks = std::min(groups_, 4 * pass.threads());
      pass.for_each(tasks, [&](int task, float* sums) {
        for (int group = groups_ * task / tasks; group < groups_ * (task + 1) / tasks; ++group) {
          for (int first = 0; first < running; first += kBlockTiles) {
            advance(pass, step, first, std::min(kBlockTiles, running - first), group, sums);
          }
        }
      });
      while (running > 0 && runs[running - 1].frames * rows_ == step.time + 1) --running;
    }
  }

 private:
  struct Step {
    const Run* runs;
    int time;
    float *cells, *before, *after;  // [runs, pitch_]; the last two are hidden states
  };

  static bool longer(const Run& a, const Run& b) { return a.frames > b.frames; }

  int64_t row_of(const Run& run, int time) const {
    return int64_t{run.first} * rows_ + (reverse_ ? run.frames * rows_ - 1 - time : time);
  }

  // One group's units in `count` streams.
  void advance(const Pass& pass, const Step& step, int first, int count, int group,
               float* sums) const {
    const float* all_gates = pass.buffer(gates_) + group * kGroup;
    for (int i = first; i < first + count; ++i) {
      const float* gates = all_gates + row_of(step.runs[i], step.time) * op_.width;
      for (int n = 0; n < kGroup; n += 16) __builtin_prefetch(gates + n, 0, 2);
    }
    multiply_group({step.before + first * pitch_, pitch_, 1}, count, group, sums);

    const int unit = group * kGateUnits, units = std::min(kGateUnits, op_.channels - unit);
    for (int i = first; i < first + count; ++i, sums += kGroup) {
      const int64_t row = row_of(step.runs[i], step.time), at = i * pitch_ + unit;
      const float* gates = all_gates + row * op_.width;
      for (int n = 0; n < units; n += kLanes) {
        constexpr int kCount = 4;
        Vec gate[kCount];
        FASTTOK_EACH(g)
        gate[g] = load(sums + g * kGateUnits + n) + load(gates + g * kGateUnits + n);
        const Vec cell =
            fma(sigmoid(gate[1]), load(step.cells + at + n), sigmoid(gate[0]) * tanh(gate[2]));
        Vec hidden = sigmoid(gate[3]) * tanh(cell);
        store(step.cells + at + n, cell);
        store(step.after + at + n, hidden);
        if (residual_width_) {
          hidden += load(pass.buffer(op_.residual) + row * residual_width_ +
                         column_ % residual_width_ + unit + n);
        }
        store(pass.buffer(op_.output) + row * output_width_ + column_ + unit + n, hidden,
              units - n);
      }
    }
  }

  const int gates_, column_;
  const bool reverse_;
  const int rows_;  // a frame
  const int output_width_, residual_width_;
  const int64_t pitch_;  // the odd cache line keeps the streams out of each other's cache sets
};
