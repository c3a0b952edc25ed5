#include "engine.h"

#include <cstring>
#include <stdexcept>
#include <utility>

namespace fasttok::cpu {
namespace {

std::vector<std::pair<std::string, KernelFactory>> factories() {
#ifdef __x86_64__
  std::vector<std::pair<std::string, KernelFactory>> found;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
      found.emplace_back("avx512", avx512::make_kernel);
    }
    found.emplace_back("avx2", avx2::make_kernel);
  }
  found.emplace_back("sse2", baseline::make_kernel);
  return found;
#else
  return {{"neon", baseline::make_kernel}};
#endif
}

// Taking over another thread's frames costs a frame of warm-up, so fewer are left to it.
constexpr int kFewestToSplit = 4;

}  // namespace

KernelFactory factory_for(const std::string& instruction_set) {
  for (const auto& [name, factory] : factories()) {
    if (name == instruction_set) return factory;
  }
  throw std::invalid_argument("this processor cannot run " + instruction_set);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : factories()) names.push_back(entry.first);
  return names;
}

Engine::Engine(const Plan& plan, const std::string& instruction_set, int max_frames, int threads)
    : frame_values_(plan.frame_values),
      input_(plan.input),
      output_(plan.output),
      max_frames_(max_frames),
      lives_(lifetimes(plan)),
      buffers_(frame_values_.size()) {
  const FloatMode mode;
  const KernelFactory make_kernel = factory_for(instruction_set);
  ThreadPool packers(threads);
  for (const Op& op : plan.ops) {
    Kernel& kernel = *kernels_.emplace_back(make_kernel(plan, op, packers));
    kernel.tail_offset =
        std::exchange(tail_values_, tail_values_ + round_up(kernel.tail_values, 16));
    kernel.ring_offset = std::exchange(ring_values_, ring_values_ + kernel.ring_values);
    workspace_values_ = std::max(workspace_values_, kernel.workspace_values);
  }
  find_dense_stage();
  lay_out_buffers();
  runs_.reserve(max_frames);
}

Engine::~Engine() { use_threads(0); }

// The longest stretch of kernels whose state one frame of warm-up restores bit for bit.
void Engine::find_dense_stage() {
  const int count = static_cast<int>(kernels_.size());
  for (int begin = 0; begin < count; ++begin) {
    int end = begin;
    for (double reach = 0; end < count && (reach += kernels_[end]->reach) < 1;) ++end;
    if (end - begin > dense_end_ - dense_begin_) dense_begin_ = begin, dense_end_ = end;
  }
}

void Engine::lay_out_buffers() {
  std::vector<Lifetime> in_step = lives_, in_lane(lives_.size());
  const auto dense = [this](int op) { return dense_begin_ <= op && op < dense_end_; };
  for (size_t b = 0; b < lives_.size(); ++b) {
    // The dense kernels take turns frame by frame, so to the step they are one operation.
    if (dense(lives_[b].first)) in_lane[b] = lives_[b], in_step[b].first = dense_begin_;
    if (dense(lives_[b].last)) in_step[b].last = dense_end_ - 1;
    if (dense(lives_[b].first) && dense(lives_[b].last)) in_step[b] = {};
  }
  step_layout_ = lay_out(frame_values_, in_step);
  dense_layout_ = lay_out(frame_values_, in_lane);
  arena_ = Floats(step_layout_.frame_values * max_frames_);
}

void Engine::use_threads(int threads) {
  // A forked child has none of the pool's threads, so it must not wait for them.
  if (pool_process_ != getpid()) static_cast<void>(pool_.release());
  pool_process_ = getpid();
  if (threads == 0 || (pool_ && pool_->threads() == threads)) return;
  while (static_cast<int>(lanes_.size()) < threads) {
    workspaces_.emplace_back(workspace_values_);
    lanes_.push_back({Floats(dense_layout_.frame_values), Floats(2 * tail_values_), buffers_});
  }
  shares_.resize(threads);
  pool_ = std::make_unique<ThreadPool>(threads);
}

void Engine::step(std::span<const Segment> segments, const void* input, void* output, int threads) {
  int frames = 0;
  runs_.clear();
  for (const Segment& segment : segments) {
    if (segment.frames < 1 || segment.frames > max_frames_ - frames) {
      throw std::invalid_argument("a segment is empty, or the step is too large");
    }
    const int64_t current = segment.steps % 2;
    runs_.push_back({segment.position ? segment.state + current * tail_values_ : nullptr,
                     segment.state + (1 - current) * tail_values_, segment.state + 2 * tail_values_,
                     segment.position, frames, static_cast<int>(segment.frames)});
    frames += segment.frames;
  }
  if (frames == 0) return;
  use_threads(std::max(threads, 1));
  for (size_t b = 0; b < buffers_.size(); ++b) {
    buffers_[b] = arena_.data() + step_layout_.offsets[b] * frames;
  }

  const FloatMode mode;
  const Pass pass{runs_, frames, buffers_.data(), pool_.get(), workspaces_.data()};
  std::memcpy(buffers_[input_], input, sizeof(float) * frames * frame_values_[input_]);
  for (int i = 0; i < dense_begin_; ++i) kernels_[i]->run(pass);
  if (dense_begin_ < dense_end_) run_dense_stage(pass);
  for (size_t i = dense_end_; i < kernels_.size(); ++i) kernels_[i]->run(pass);
  std::memcpy(output, buffers_[output_], sizeof(float) * frames * frame_values_[output_]);
}

void Engine::run_dense_stage(const Pass& step) {
  const int threads = step.threads();
  if (step.frames < kFewestToSplit * threads && step.runs.size() < static_cast<size_t>(threads)) {
    for (int frame = 0; frame < step.frames; ++frame) {  // too few to share: split each kernel
      run_dense_frame(step, frame, false, step.pool, 0);
    }
    return;
  }
  for (int i = 0; i < threads; ++i) {
    shares_[i] = {step.frames * i / threads, step.frames * (i + 1) / threads};
  }
  step.pool->run(threads, [&](int share, int worker) {
    for (int frame, previous = -1; take_frame(share, frame); previous = frame) {
      if (frame != step.run_of(frame).first && frame != previous + 1) {
        run_dense_frame(step, frame - 1, true, nullptr, worker);
      }
      run_dense_frame(step, frame, false, nullptr, worker);
    }
  });
}

// A thread that has finished its share takes the second half of the largest one left.
bool Engine::take_frame(int share, int& frame) {
  const std::lock_guard lock(shares_mutex_);
  Share& own = shares_[share];
  if (own.next == own.end) {
    const auto smaller = [](Share a, Share b) { return a.end - a.next < b.end - b.next; };
    Share& largest = *std::max_element(shares_.begin(), shares_.end(), smaller);
    if (largest.end - largest.next < kFewestToSplit) return false;
    own = {(largest.next + largest.end + 1) / 2, largest.end};
    largest.end = own.next;
  }
  frame = own.next++;
  return true;
}

// A warm-up starts from empty tails and keeps only the tails that it leaves, which are right.
void Engine::run_dense_frame(const Pass& step, int frame, bool warm_up, ThreadPool* pool,
                             int worker) {
  Lane& lane = lanes_[worker];
  for (size_t b = 0; b < buffers_.size(); ++b) {
    const bool local = lives_[b].first >= dense_begin_ && (warm_up || lives_[b].last < dense_end_);
    lane.buffers[b] = local ? lane.arena.data() + dense_layout_.offsets[b]
                            : buffers_[b] + int64_t{frame} * frame_values_[b];
  }
  const Run& whole = step.run_of(frame);
  const auto tails_before = [&](int f) { return lane.tails.data() + f % 2 * tail_values_; };
  const Run run{
      warm_up                ? nullptr
      : frame == whole.first ? whole.tails
                             : tails_before(frame),
      frame + 1 == whole.first + whole.frames ? whole.next_tails : tails_before(frame + 1),
      whole.rings,
      whole.position + frame - whole.first,
      0,
      1};
  const Pass pass{{&run, 1}, 1, lane.buffers.data(), pool, &workspaces_[worker]};
  for (int i = dense_begin_; i < dense_end_; ++i) kernels_[i]->run(pass);
}

}  // namespace fasttok::cpu
