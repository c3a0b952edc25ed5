// Ways to get several rows of a Product from fewer multiplications than the direct form takes.
//
// A form cuts the input window of a tile of `rows` output rows into blocks, and likewise the
// weights and the output. Product j multiplies a combination of input blocks by a combination of
// weight blocks; each output block is a combination of the products. Tiles lie at fixed places in a
// stream, and the choice of form depends on the layer alone, so a step's shape changes no bit.
#pragma once

#include <array>
#include <initializer_list>

#include "../plan.h"

namespace fasttok::cpu {

constexpr int kMaxProducts = 12, kMaxTileRows = 8, kMaxWeightBlocks = 7;

struct Form {
  int rows, products, input_blocks, weight_blocks;
  int splits;  // parts that the input and the output channels are each cut into
  // The first 2 * pairs products come in twos, which `input` gives as their half sum and half
  // difference, and `output` takes as their sum and difference. That halves the additions.
  int pairs;
  double input[kMaxProducts][kMaxProducts];
  double weight[kMaxProducts][kMaxWeightBlocks];
  double output[kMaxTileRows][kMaxProducts];
  // A product with a row here gets its weights from other products' weights, in float32. A live
  // frame, which waits on memory, works them out again instead of reading them.
  double derived[kMaxProducts][kMaxProducts];

  constexpr std::array<bool, kMaxProducts> derived_flags() const {
    std::array<bool, kMaxProducts> flags = {};
    for (int j = 0; j < products; ++j) {
      for (double factor : derived[j]) flags[j] |= factor != 0;
    }
    return flags;
  }
};

// Winograd's F(rows, taps), by interpolation at plus and minus each of `magnitudes`, at zero if
// the count needs it, and at infinity.
constexpr Form winograd(int rows, int taps, std::initializer_list<double> magnitudes) {
  const int count = rows + taps - 1, finite = count - 1;
  Form form{rows, count, count, taps, 1, static_cast<int>(magnitudes.size()), {}, {}, {}, {}};
  double points[kMaxProducts] = {};
  for (int j = 0; j < 2 * form.pairs; ++j) points[j] = magnitudes.begin()[j / 2] * (j % 2 ? -1 : 1);

  for (int j = 0; j < count; ++j) {
    double* polynomial = form.input[j];  // vanishes at every other finite point
    double at_point = polynomial[0] = 1;
    for (int other = 0; other < finite; ++other) {
      if (other == j) continue;
      for (int i = finite; i >= 0; --i) {
        polynomial[i] = (i ? polynomial[i - 1] : 0) - points[other] * polynomial[i];
      }
      at_point *= points[j] - points[other];
    }
    double power = 1;
    for (int i = 0; j < finite && i < count; ++i, power *= points[j]) {
      if (i < taps) form.weight[j][i] = power / at_point;
      if (i < rows) form.output[i][j] = power;
    }
  }
  form.weight[finite][taps - 1] = form.output[rows - 1][finite] = 1;
  for (int j = 1; taps == 2 && j < finite; ++j) {
    form.derived[j][0] = form.weight[j][0] / form.weight[0][0];
    form.derived[j][finite] = form.weight[j][1] - form.derived[j][0] * form.weight[0][1];
  }

  const auto halve = [](double& a, double& b) {
    const double sum = a + b;
    b = (a - b) / 2;
    a = sum / 2;
  };
  for (int j = 0; j < 2 * form.pairs; j += 2) {
    for (int i = 0; i < count; ++i) halve(form.input[j][i], form.input[j + 1][i]);
    for (int i = 0; i < rows; ++i) halve(form.output[i][j], form.output[i][j + 1]);
  }
  return form;
}

// The points are short binary fractions, so the input and output tables are exact in float32.
// Among such points these give about the least rounding error: 2 to 11 times the direct form's.
inline constexpr Form kF8x2 = winograd(8, 2, {0.25, 0.625, 1.25, 2});
inline constexpr Form kF4x2 = winograd(4, 2, {0.5, 1.25});
inline constexpr Form kF2x2 = winograd(2, 2, {1});
inline constexpr Form kF8x3 = winograd(8, 3, {0.375, 0.75, 1.25, 2.5});
inline constexpr Form kF4x3 = winograd(4, 3, {0.625, 1.5});
inline constexpr Form kF2x3 = winograd(2, 3, {1});
// With twelve points the tables round, and the error is 24 times the direct form's. F(8,7) would
// save an eighth more at 60 times, which moves too many tokens.
inline constexpr Form kF6x7 = winograd(6, 7, {0.375, 0.6875, 1, 1.5, 2.75});

// Strassen's seven products for two rows, two halves of the input and two halves of the output.
// clang-format off
inline constexpr Form kStrassen = {2, 7, 4, 4, 2, 0,
    {{1, 0, 0, 1}, {0, 0, 1, 1}, {1, 0, 0, 0}, {0, 0, 0, 1}, {1, 1, 0, 0}, {-1, 0, 1, 0}, {0, 1, 0, -1}},
    {{1, 0, 0, 1}, {1, 0, 0, 0}, {0, 1, 0, -1}, {-1, 0, 1, 0}, {0, 0, 0, 1}, {1, 1, 0, 0}, {0, 0, 1, 1}},
    {{1, 0, 0, 1, -1, 0, 1}, {0, 0, 1, 0, 1, 0, 0}, {0, 1, 0, 1, 0, 0, 0}, {1, -1, 1, 0, 0, 1, 0}},
    {{}, {}, {}, {}, {1, -1}, {1, 0, 1}, {1, 0, 0, 1}}};
// clang-format on

inline constexpr Form kDirect = {1, 1, 1, 1, 1, 0, {{1}}, {{1}}, {{1}}, {}};

// Whether `form` has the operation's shape, dilation aside, and gains by it.
inline bool suits(const Form& form, const Product& op) {
  const int depth = op.taps * op.channels;
  if (form.splits == 2) {  // an eighth saved repays the additions only in large layers
    return depth >= 512 && op.width >= 512 && depth % 2 == 0 && op.width % 2 == 0;
  }
  return op.taps == form.weight_blocks * op.stride && depth >= 32 && op.width >= 16;
}

}  // namespace fasttok::cpu
