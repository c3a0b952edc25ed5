// Places a plan's buffers in one arena, so that buffers that are never live together share memory.
#pragma once

#include <algorithm>
#include <climits>
#include <numeric>

#include "plan.h"

namespace fasttok {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline std::vector<int> buffers_of(const Product& op) {
  return {op.input, op.residual, op.output, op.activated};
}
inline std::vector<int> buffers_of(const Conv& op) {
  return buffers_of(static_cast<const Product&>(op));
}
inline std::vector<int> buffers_of(const Recurrence& op) {
  return {op.gates, op.residual, op.output};
}
inline std::vector<int> buffers_of(const Pick& op) {
  return {op.scores, op.input, op.codes, op.remainder};
}
inline std::vector<int> buffers_of(const Gather& op) { return {op.codes, op.output}; }
template <class Unary>
std::vector<int> buffers_of(const Unary& op) {
  return {op.input, op.output};
}

// The first and last operation that touch a buffer. The plan's input and output outlast them all.
struct Lifetime {
  int first = INT_MAX, last = -1;

  bool overlaps(const Lifetime& other) const { return first <= other.last && other.first <= last; }
};

inline std::vector<Lifetime> lifetimes(const Plan& plan) {
  std::vector<Lifetime> lives(plan.frame_values.size());
  for (int i = 0; i < static_cast<int>(plan.ops.size()); ++i) {
    for (int buffer : std::visit([](const auto& op) { return buffers_of(op); }, plan.ops[i])) {
      if (buffer != kNoBuffer) lives[buffer] = {std::min(lives[buffer].first, i), i};
    }
  }
  lives[plan.input].first = -1;
  lives[plan.output].last = INT_MAX;
  return lives;
}

// In values per frame: in an arena for n frames, buffer b starts at offsets[b] * n.
struct Layout {
  std::vector<int64_t> offsets;
  int64_t frame_values = 0;
};

// First fit, largest first. A buffer with an empty lifetime gets no room.
inline Layout lay_out(const std::vector<int>& frame_values, const std::vector<Lifetime>& lives) {
  const auto size = [&](int buffer) { return round_up(frame_values[buffer], 16); };  // cache lines
  std::vector<int> order(frame_values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return size(a) > size(b); });

  Layout layout{std::vector<int64_t>(frame_values.size())};
  std::vector<int> placed;  // by rising offset
  for (int buffer : order) {
    if (lives[buffer].first > lives[buffer].last) continue;
    int64_t& offset = layout.offsets[buffer];
    for (int other : placed) {
      if (lives[buffer].overlaps(lives[other]) && layout.offsets[other] < offset + size(buffer)) {
        offset = std::max(offset, layout.offsets[other] + size(other));
      }
    }
    const auto later = [&](int other) { return layout.offsets[other] > offset; };
    placed.insert(std::find_if(placed.begin(), placed.end(), later), buffer);
    layout.frame_values = std::max(layout.frame_values, offset + size(buffer));
  }
  return layout;
}

}  // namespace fasttok
