// The additions on either side of a form's products, unrolled from its tables. Part of kernels.h.

// `count` arrays: array i starts at data + (i / splits) * stride + (i % splits) * split_stride.
struct Blocks {
  const float* data;
  int64_t stride, split_stride;
};

// The sum of factors[i] * terms[i], in order. Constant factors fold to additions or to nothing.
template <int kCount>
FASTTOK_INLINE Vec combine(const double* factors, const Vec (&terms)[kCount]) {
  int lead = -1;  // a term with factor 1 starts the sum for free
  FASTTOK_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (factors[i] == 1 || (factors[i] != 0 && lead < 0)) lead = i;
  }
  Vec sum = factors[lead] == 1 ? terms[lead] : terms[lead] * static_cast<float>(factors[lead]);
  FASTTOK_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i == lead || factors[i] == 0) continue;
    sum = factors[i] == 1    ? sum + terms[i]
          : factors[i] == -1 ? sum - terms[i]
                             : fma(terms[i], static_cast<float>(factors[i]), sum);
  }
  return sum;
}

// `count` values of each input block -> the same of each product's operand, `stride` apart.
template <const Form& kForm>
void transform_input(const Blocks blocks, int count, float* operands, int64_t stride) {
  for (int k = 0; k < count; k += kLanes) {
    Vec x[kForm.input_blocks];
    FASTTOK_UNROLL
    for (int i = 0; i < kForm.input_blocks; ++i) {
      x[i] = load(blocks.data + i / kForm.splits * blocks.stride +
                  i % kForm.splits * blocks.split_stride + k);
    }
    FASTTOK_UNROLL
    for (int j = 0; j < 2 * kForm.pairs; j += 2) {
      const Vec a = combine(kForm.input[j], x), b = combine(kForm.input[j + 1], x);
      store(operands + j * stride + k, a + b);
      store(operands + (j + 1) * stride + k, a - b);
    }
    FASTTOK_UNROLL
    for (int j = 2 * kForm.pairs; j < kForm.products; ++j) {
      store(operands + j * stride + k, combine(kForm.input[j], x));
    }
  }
}

// `count` values of each product, `stride` apart -> the same of each output block, dense.
template <const Form& kForm>
void transform_output(const float* products, int64_t stride, int count, float* blocks) {
  for (int n = 0; n < count; n += kLanes) {
    Vec p[kForm.products];
    FASTTOK_UNROLL
    for (int j = 0; j < kForm.products; ++j) p[j] = load(products + j * stride + n);
    FASTTOK_UNROLL
    for (int j = 0; j < 2 * kForm.pairs; j += 2) {
      const Vec sum = p[j] + p[j + 1];
      p[j + 1] = p[j] - p[j + 1];
      p[j] = sum;
    }
    FASTTOK_UNROLL
    for (int o = 0; o < kForm.rows * kForm.splits; ++o) {
      store(blocks + o * count + n, combine(kForm.output[o], p));
    }
  }
}

template <const Form& kForm>
constexpr std::array<bool, kMaxProducts> kIsDerived = kForm.derived_flags();

// One vector of every product's weights, which lie `stride` apart. Derived ones are not read.
template <const Form& kForm>
FASTTOK_INLINE void load_weights(const float* from, int64_t stride,
                                 Vec (&weights)[kForm.products]) {
  constexpr int kCount = kForm.products;
  FASTTOK_EACH(j) weights[j] = kIsDerived<kForm>[j] ? Vec{} : load(from + j * stride);
  FASTTOK_EACH(j) if (kIsDerived<kForm>[j]) weights[j] = combine(kForm.derived[j], weights);
}

template <const Form& kForm>
void derive_weights(float* packed, int64_t stride) {
  constexpr int kCount = kForm.products;
  for (int64_t at = 0; at < stride; at += kLanes) {
    Vec weights[kCount];
    load_weights<kForm>(packed + at, stride, weights);
    FASTTOK_EACH(j) if (kIsDerived<kForm>[j]) store(packed + j * stride + at, weights[j]);
  }
}

// All products of one tile with one whole panel: the same sums as multiply_panel gives, from the
// least memory. The strides of `tile` lead from product to product, as `b_stride` does.
template <const Form& kForm>
void multiply_live(const Tile& tile, int64_t b_stride) {
  constexpr int kCount = kForm.products;
  constexpr int kAhead = 256;  // floats: enough lines in flight to fill the memory bus
  Vec sums[kVectors][kCount] = {};
  for (int k = 0; k < tile.depth; ++k) {
    FASTTOK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const float* b = tile.b + k * kPanel + v * kLanes;
      FASTTOK_EACH(j) {
        if (v * kLanes % 16 == 0 && !kIsDerived<kForm>[j])
          __builtin_prefetch(b + j * b_stride + kAhead);
      }
      Vec weights[kCount];
      load_weights<kForm>(b, b_stride, weights);
      FASTTOK_EACH(j) sums[v][j] = fma(weights[j], tile.a[j * tile.a_stride + k], sums[v][j]);
    }
  }
  FASTTOK_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    float* c = tile.c + v * kLanes;
    if (tile.accumulate) FASTTOK_EACH(j) sums[v][j] += load(c + j * tile.c_stride);
    FASTTOK_EACH(j) store(c + j * tile.c_stride, sums[v][j]);
  }
}

struct CompiledForm : Form {
  decltype(&transform_input<kDirect>) to_operands;
  decltype(&transform_output<kDirect>) to_outputs;
  decltype(&derive_weights<kDirect>) derive;
  decltype(&multiply_live<kDirect>) multiply;
};

template <const Form& kForm>
constexpr CompiledForm kCompiled{kForm, transform_input<kForm>, transform_output<kForm>,
                                 derive_weights<kForm>, multiply_live<kForm>};
