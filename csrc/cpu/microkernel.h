// The inner loop of every matrix product. Part of kernels.h.

// kRows x kVectors sums, kVectors weights and one input fill the 16 or 32 vector registers.
constexpr int kRows = 6;
constexpr int kPanel = kVectors * kLanes;     // columns
constexpr int kFetches = (kPanel + 15) / 16;  // cache lines in a row of a panel

// c[rows, columns] = or += a[rows, depth] * b[depth, columns], summed in order of depth.
struct Tile {
  const float* a;
  int64_t a_stride;
  const float* b;  // dense: `columns` floats a row
  float* c;
  int64_t c_stride;
  int depth;
  bool accumulate;
  // Weights to fetch meanwhile: kFetches lines every 4 rows of b, `ahead_stride` floats apart.
  const float* ahead;
  int64_t ahead_stride;
};

template <int kTileRows, int kTileVectors>
FASTTOK_INLINE void multiply_tile(const Tile& tile) {
  Vec sums[kTileRows][kTileVectors] = {};
  const float *a = tile.a, *b = tile.b, *ahead = tile.ahead;
  const int64_t a_stride = tile.a_stride, ahead_stride = tile.ahead_stride;
  const auto advance = [&]() FASTTOK_INLINE_LAMBDA {
    Vec weights[kTileVectors];
    FASTTOK_UNROLL
    for (int v = 0; v < kTileVectors; ++v) weights[v] = load(b + v * kLanes);
    FASTTOK_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      FASTTOK_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        accumulate(sums[r][v], weights[v], splat(a[r * a_stride]));
      }
    }
    ++a;
    b += kTileVectors * kLanes;
  };
  for (int fours = tile.depth / 4; fours > 0; --fours) {
    FASTTOK_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i < kFetches) __builtin_prefetch(ahead, 0, 2), ahead += ahead_stride;
      advance();
    }
  }
  for (int rest = tile.depth % 4; rest > 0; --rest) advance();

  float* c = tile.c;
  const int64_t c_stride = tile.c_stride;
  if (tile.accumulate) {
    FASTTOK_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      FASTTOK_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] += load(c + r * c_stride + v * kLanes);
    }
  }
  FASTTOK_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    FASTTOK_UNROLL
    for (int v = 0; v < kTileVectors; ++v) store(c + r * c_stride + v * kLanes, sums[r][v]);
  }
}

// `count` tiles, one below the other. Leaves `tile` at the rows after them.
template <int kTileRows, int kTileVectors>
void multiply_tiles(Tile& tile, int count) {
  for (; count > 0; --count) {
    multiply_tile<kTileRows, kTileVectors>(tile);
    tile.a += kTileRows * tile.a_stride;
    tile.c += kTileRows * tile.c_stride;
    tile.ahead += tile.depth / 4 * kFetches * tile.ahead_stride;
  }
}

template <int... kShape>
constexpr auto tile_functions(std::integer_sequence<int, kShape...>) {
  return std::array{multiply_tiles<kShape / kVectors + 1, kShape % kVectors + 1>...};
}

// Any number of rows times one panel of up to kPanel columns, a multiple of kLanes. Meanwhile it
// fetches from tile.ahead: as many weights again, unless the tile has an ahead_stride.
FASTTOK_INLINE void multiply_panel(Tile tile, int rows, int columns) {
  static constexpr auto kFunctions =
      tile_functions(std::make_integer_sequence<int, kRows * kVectors>());
  const auto multiply = [&](int tile_rows, int count) {
    if (count > 0) kFunctions[(tile_rows - 1) * kVectors + columns / kLanes - 1](tile, count);
  };
  // Tiles of nearly equal height, since fewer than 4 rows leave the multipliers waiting.
  const int tiles = (rows + kRows - 1) / kRows, height = rows / tiles, taller = rows % tiles;
  if (!tile.ahead_stride) tile.ahead_stride = (4 * columns - 1) / (kFetches * tiles) + 1;
  multiply(height + 1, taller);
  multiply(height, tiles - taller);
}
