// One direction of a codec as a list of operations. Python writes it; every back end reads it.
//
// A buffer holds a fixed number of 4-byte values per frame, laid out [time, channels], for all the
// streams of a step, one after another. Each operation views it with its own row width. Every
// buffer is written once, except that a Pick or a Recurrence fills its own columns of a shared one.
// Weights are float32 in host memory and are valid only while an engine is being built.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

namespace fasttok {

constexpr int kNoBuffer = -1;

enum class Activation { kNone, kElu, kGelu };

// A matrix product over overlapping rows: a causal conv, a transposed conv or a linear layer.
//   y[r, n] = bias[n] + residual[r, n] + sum over t, c of
//             weight[n, t, c] * input[r * stride + t * dilation - history(), c]
// Rows before a stream's start are zeros, or copies of its first row if `replicate` is set.
struct Product {
  int input, residual;
  int output, activated;  // y and activation(y); either may be kNoBuffer
  int channels, taps, stride, dilation, width;
  Activation activation;
  bool replicate;
  bool exact;           // keeps float32 accuracy at any precision: the codebook search
  const float* weight;  // [width, taps, channels]
  const float* bias;    // [width]

  int history() const { return (taps - 1) * dilation + 1 - stride; }
};

// LayerNorm over rows of `width` values.
struct Norm {
  int input, output, width;
  float epsilon;
  const float *weight, *bias;  // [width]
};

// Causal attention over the last `window` rows, the query's own included. Input rows are
// [3, heads, head_dim]: queries (already scaled), keys and values. Queries and keys of row p of a
// stream are rotated first: the pair (i, i + head_dim / 2) by p * turns[i] whole turns.
struct Attention {
  int input, output, heads, head_dim, window;
  const float* turns;  // [head_dim / 2]
};

// A depthwise transposed conv with two taps; the row before a stream's start is zero.
//   output[r * stride + s, c] = weight[0, s, c] * input[r - 1, c] + weight[1, s, c] * input[r, c]
struct Upsample {
  int input, output, channels, stride;
  const float* weight;  // [2, stride, channels]
};

// Ends a codebook search, whose scores a Product made. Writes the index of each frame's lowest
// score (the first, in a tie) to codes[frame, column], and the input less that entry to
// `remainder`, which may be kNoBuffer.
struct Pick {
  int scores, input, codes, remainder, column, entries, width;
  const float* codebook;  // [entries, width]
};

// output[frame] = sum over i < count, in order, of codebooks[i, codes[frame, column + i]]
// A negative code adds nothing.
struct Gather {
  int codes, output, column, count, entries, width;
  const float* codebooks;  // [count, entries, width]
};

// The operations below look ahead, so every segment of their steps must be a whole stream.

enum class Function { kIdentity, kElu, kRelu, kTanh, kSnake };

constexpr int kFilterTaps = 12;

// A function of each value. Snake is x + gain[c] * sin(frequency[c] * x)^2.
// With `filters` Snake runs at twice the rate, where x and s each repeat their first and last rows:
//   s[m] = snake(sum over r of filters[0, m + 5 - 2 r] * x[r])
//   y[r] = sum over k of filters[1, k] * s[2 r + k - 5]
struct Prologue {
  Function function;
  const float *frequency, *gain;  // [channels], for Snake
  const float* filters;           // [2, kFilterTaps], or null
};

// A Product of prologue(input) with `before` rows of padding ahead of the stream, and the rest of
// history() behind it. The padding is zeros, or if `reflect` is set the mirror image of the stream,
// which zeros first make longer than either padding.
struct Conv : Product {
  int before;
  bool reflect;
  Prologue prologue;
};

constexpr int kGateUnits = 16;

// One direction of an LSTM layer, from a zero state, whose input a Product has made into `gates`.
// A row of those is [ceil(hidden / kGateUnits), 4, kGateUnits], in the order input, forget, cell,
// output. Row r's state h goes to `hidden` columns of the output, whose others it leaves alone:
//   output[r, column + n] = h[n] + residual[r, (column + n) mod the residual's width]
struct Recurrence {
  int gates, residual, output, column, hidden, width;
  bool reverse;
  const float* weight;  // [width, hidden], where `width` is that of a row of gates
};

using Op = std::variant<Product, Norm, Attention, Upsample, Pick, Gather, Conv, Recurrence>;

struct Plan {
  std::vector<int> frame_values;  // per buffer
  std::vector<Op> ops;
  int input, output;  // buffers: float32 audio and int32 codes, in either order
};

// One stream's share of a step; a row of the int64 table that Python passes.
struct Segment {
  float* state;      // the engine's state_values() floats; ignored where position is 0
  int64_t position;  // frames done before this step
  int64_t frames;    // at least 1
  int64_t steps;     // steps done; its parity says which copy of double-buffered state is current
};

}  // namespace fasttok
