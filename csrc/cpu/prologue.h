// Applies a Conv's prologue to some rows of a stream, on their way to the product. Part of
// kernels.h.

// x += gain * sin(pi * turns * x)^2 for several vectors at once, whose long chains then overlap.
// Vector i belongs to the channels of vector i % kColumns.
template <int kColumns, int kCount>
FASTTOK_INLINE void snake(Vec (&x)[kCount], const float* turns, const float* gain) {
  constexpr float kRounder = 0x1.8p23f;
  Vec u[kCount], p[kCount];
  FASTTOK_EACH(i) {
    const Vec rate = load(turns + i % kColumns * kLanes);
    const Vec r =
        fma(x[i], rate, kRounder - fma(x[i], rate, kRounder));  // less the nearest integer
    u[i] = r * r;
  }
  // sin(pi r)^2 / r^2 for |r| <= 1/2; the square of the sine is good to 7e-9.
  FASTTOK_EACH(i) p[i] = fma(u[i], -3.27753535f, 12.9942223f);
  FASTTOK_EACH(i) p[i] = fma(p[i], u[i], -30.08695f);
  FASTTOK_EACH(i) p[i] = fma(p[i], u[i], 42.7255156f);
  FASTTOK_EACH(i) p[i] = fma(p[i], u[i], -32.4695888f);
  FASTTOK_EACH(i) p[i] = fma(p[i], u[i], 9.86960307f);
  FASTTOK_EACH(i) x[i] = fma(p[i], u[i] * load(gain + i % kColumns * kLanes), x[i]);
}

class RowFunction {
 public:
  RowFunction(const Prologue& prologue, int channels)
      : function_(prologue.function), channels_(channels), padded_(round_up(channels, 16)) {
    if (function_ != Function::kSnake) return;
    turns_ = copy_with_slack(prologue.frequency, channels);
    for (float& value : turns_) value = static_cast<float>(value * std::numbers::inv_pi);
    gain_ = copy_with_slack(prologue.gain, channels);
    for (int i = 0; prologue.filters && i < 2 * kFilterTaps; ++i) {
      filters_.insert(filters_.end(), kLanes, prologue.filters[i]);
    }
  }

  bool is_identity() const { return function_ == Function::kIdentity; }
  int64_t spare_values() const { return kFilterTaps * padded_; }

  // Rows [first, end) of a stream of `length` rows. It may write kSlack values past them.
  void apply(const float* stream, int length, int first, int end, float* to, float* spare) const {
    const float* from = stream + int64_t{first} * channels_;
    const int count = (end - first) * channels_;
    if (function_ == Function::kIdentity) {
      std::copy_n(from, count, to);
    } else if (function_ == Function::kElu) {
      map<Function::kElu>(from, count, to);
    } else if (function_ == Function::kRelu) {
      map<Function::kRelu>(from, count, to);
    } else if (function_ == Function::kTanh) {
      map<Function::kTanh>(from, count, to);
    } else if (filters_.empty()) {
      for (int at = 0; at < count; at += channels_) snake_row<4>(from + at, 0, to + at);
    } else {
      filtered_snake(stream, length, first, end, to, spare);
    }
  }

 private:
  static constexpr int kPairs = kFilterTaps / 2;

  template <Function kFunction, int kCount = 4>
  static void map(const float* from, int count, float* to) {
    int at = 0;
    for (; at + (kCount - 1) * kLanes < count; at += kCount * kLanes) {
      Vec x[kCount];
      FASTTOK_EACH(i) x[i] = load(from + at + i * kLanes);
      FASTTOK_EACH(i) {
        x[i] = kFunction == Function::kElu    ? elu(x[i])
               : kFunction == Function::kTanh ? tanh(x[i])
                                              : max(Vec{}, x[i]);
      }
      FASTTOK_EACH(i) store(to + at + i * kLanes, x[i]);
    }
    if constexpr (kCount > 1) map<kFunction, 1>(from + at, count - at, to + at);
  }

  // Each of these takes a row's channels from c on, kCount vectors at a time, and then the rest.
  template <int kCount>
  FASTTOK_INLINE void snake_row(const float* from, int c, float* to) const {
    const float *turns = turns_.data(), *gain = gain_.data();
    for (const int end = channels_ - (kCount - 1) * kLanes; c < end; c += kCount * kLanes) {
      Vec x[kCount];
      FASTTOK_EACH(i) x[i] = load(from + c + i * kLanes);
      snake<kCount>(x, turns + c, gain + c);
      FASTTOK_EACH(i) store(to + c + i * kLanes, x[i]);
    }
    if constexpr (kCount > 1) snake_row<kCount / 2>(from, c, to);
  }

  // Pair p is s[2p - 1] and s[2p], which both come from rows p - 3 to p + 2.
  template <int kCount>
  FASTTOK_INLINE void make_pair(const float* const (&rows)[kPairs], int c, float* pair) const {
    const float *turns = turns_.data(), *gain = gain_.data(), *filter = filters_.data();
    const int padded = padded_;
    for (const int end = channels_ - (kCount - 1) * kLanes; c < end; c += kCount * kLanes) {
      Vec s[2 * kCount] = {};
      FASTTOK_UNROLL
      for (int t = 0; t < kPairs; ++t) {
        const float* taps = filter + (kFilterTaps - 2 - 2 * t) * kLanes;
        FASTTOK_EACH(i) {
          const Vec x = load(rows[t] + c + i * kLanes);
          s[i] = fma(x, load(taps), s[i]);
          s[kCount + i] = fma(x, load(taps + kLanes), s[kCount + i]);
        }
      }
      snake<kCount>(s, turns + c, gain + c);
      FASTTOK_EACH(i) store(pair + c + i * kLanes, s[i]);
      FASTTOK_EACH(i) store(pair + padded + c + i * kLanes, s[kCount + i]);
    }
    if constexpr (kCount > 1) make_pair<kCount - 1>(rows, c, pair);
  }

  template <int kCount>
  FASTTOK_INLINE void filter_pairs(float* const (&pairs)[kPairs], int c, float* to) const {
    const float* filter = filters_.data() + kFilterTaps * kLanes;
    const int padded = padded_;
    for (const int end = channels_ - (kCount - 1) * kLanes; c < end; c += kCount * kLanes) {
      Vec odd[kCount] = {}, even[kCount] = {};
      FASTTOK_UNROLL
      for (int t = 0; t < kPairs; ++t) {
        const float *pair = pairs[t] + c, *taps = filter + 2 * t * kLanes;
        FASTTOK_EACH(i) odd[i] = fma(load(pair + i * kLanes), load(taps), odd[i]);
        FASTTOK_EACH(i)
        even[i] = fma(load(pair + padded + i * kLanes), load(taps + kLanes), even[i]);
      }
      FASTTOK_EACH(i) store(to + c + i * kLanes, odd[i] + even[i]);
    }
    if constexpr (kCount > 1) filter_pairs<kCount - 1>(pairs, c, to);
  }

  // Row r comes from pairs r - 2 to r + 3, which take turns in `ring`.
  void filtered_snake(const float* stream, int length, int first, int end, float* to,
                      float* ring) const {
    float* pairs[kPairs];
    for (int t = 0; t < kPairs; ++t) pairs[t] = ring + 2 * t * padded_;
    for (int p = first - 2; p < end + 3; ++p) {
      float* pair = pairs[0];
      FASTTOK_UNROLL
      for (int t = 0; t < kPairs; ++t) pairs[t] = t + 1 < kPairs ? pairs[t + 1] : pair;
      const float* rows[kPairs];
      const int centre = std::clamp(p, 0, length);
      FASTTOK_UNROLL
      for (int t = 0; t < kPairs; ++t) {
        rows[t] = stream + int64_t{std::clamp(centre - 3 + t, 0, length - 1)} * channels_;
      }
      make_pair<3>(rows, 0, pair);
      if (p <= 0) std::copy_n(pair + padded_, padded_, pair);
      if (p >= length) std::copy_n(pair, padded_, pair + padded_);
      if (p >= first + 3) filter_pairs<3>(pairs, 0, to + (p - 3 - first) * channels_);
    }
  }

  const Function function_;
  const int channels_, padded_;
  std::vector<float> turns_, gain_;  // turns: half turns of the sine for a unit of input
  std::vector<float> filters_;       // a whole vector for each tap
};
