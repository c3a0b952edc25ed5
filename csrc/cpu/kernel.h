// The boundary between the engine and the code that is compiled once per instruction set.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "../layout.h"
#include "memory.h"
#include "thread_pool.h"

namespace fasttok::cpu {

// Consecutive frames of one stream.
struct Run {
  const float* tails;  // the rows before them, for every kernel; null at a stream's start
  float* next_tails;
  float* rings;
  int64_t position;   // in the stream
  int first, frames;  // in the buffers
};

// What a kernel works on, and who does the work: a whole pool, or one worker alone.
struct Pass {
  std::span<const Run> runs;
  int frames;
  float* const* buffers;
  ThreadPool* pool;
  const Floats* workspaces;  // one per thread

  int threads() const { return pool ? pool->threads() : 1; }
  float* buffer(int index) const { return index == kNoBuffer ? nullptr : buffers[index]; }

  const Run& run_of(int64_t frame) const {
    const auto ended = [=](const Run& run) { return run.first + run.frames <= frame; };
    return *std::partition_point(runs.begin(), runs.end(), ended);
  }

  // Calls task(index, workspace) for every index below `tasks`.
  template <class Task>
  void for_each(int tasks, const Task& task) const {
    if (pool && tasks > 1) {
      pool->run(tasks, [&](int index, int worker) { task(index, workspaces[worker].data()); });
    } else {
      for (int index = 0; index < tasks; ++index) task(index, workspaces[0].data());
    }
  }
};

// One operation with its weights packed for an instruction set.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Pass& pass) const = 0;

  // What it needs, in floats: per stream, per stream and per thread.
  int64_t tail_values = 0, ring_values = 0, workspace_values = 0;
  // Where the engine put its share of each stream's tails and rings.
  int64_t tail_offset = 0, ring_offset = 0;
  // How far into a frame, as a fraction, a wrong tail can change the output's bits. It is below 1
  // only for a kernel that runs well on one frame at a time.
  double reach = 1;
};

using KernelFactory = std::unique_ptr<Kernel> (*)(const Plan& plan, const Op& op, ThreadPool& pool);

// Throws if this processor cannot run that set.
KernelFactory factory_for(const std::string& instruction_set);

namespace avx512 {
std::unique_ptr<Kernel> make_kernel(const Plan& plan, const Op& op, ThreadPool& pool);
}
namespace avx2 {
std::unique_ptr<Kernel> make_kernel(const Plan& plan, const Op& op, ThreadPool& pool);
}
namespace baseline {
std::unique_ptr<Kernel> make_kernel(const Plan& plan, const Op& op, ThreadPool& pool);
}

}  // namespace fasttok::cpu
