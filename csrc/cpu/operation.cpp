#include "operation.h"

#include <stdexcept>

namespace fasttok::cpu {
namespace {

// Each calling thread has its own, which all operations share.
struct Crew {
  std::unique_ptr<ThreadPool> pool;
  std::vector<Floats> workspaces;
  int64_t workspace_values = 0;
};

}  // namespace

Operation::Operation(const Plan& plan, const std::string& instruction_set, int threads) {
  const Conv* op = plan.ops.size() == 1 ? std::get_if<Conv>(&plan.ops[0]) : nullptr;
  if (!op || op->input != 0 || op->output != 1 || op->channels % (2 * kSlack) != 0) {
    throw std::invalid_argument("an operation by itself must be a Conv of whole vectors");
  }
  const FloatMode mode;
  ThreadPool packers(threads);
  kernel_ = factory_for(instruction_set)(plan, plan.ops[0], packers);
}

void Operation::run(const void* input, void* output, int frames, int threads) const {
  thread_local Crew crew;
  if (!crew.pool || crew.pool->threads() != threads)
    crew.pool = std::make_unique<ThreadPool>(threads);
  if (crew.workspace_values < kernel_->workspace_values) {
    crew.workspace_values = kernel_->workspace_values;
    crew.workspaces.clear();
  }
  while (std::ssize(crew.workspaces) < threads) crew.workspaces.emplace_back(crew.workspace_values);

  const FloatMode mode;
  const Run run{nullptr, nullptr, nullptr, 0, 0, frames};
  float* const buffers[] = {static_cast<float*>(const_cast<void*>(input)),
                            static_cast<float*>(output)};
  kernel_->run({{&run, 1}, frames, buffers, crew.pool.get(), crew.workspaces.data()});
}

}  // namespace fasttok::cpu
