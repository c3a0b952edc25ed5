// A plan of one operation, for a caller that does the work around it. It runs on the caller's own
// memory, from any number of threads at once.
#pragma once

#include "kernel.h"

namespace fasttok::cpu {

class Operation {
 public:
  Operation(const Plan& plan, const std::string& instruction_set, int threads);

  // One whole stream. The input has no slack, so its rows must be whole vectors in every form.
  void run(const void* input, void* output, int frames, int threads) const;

 private:
  std::unique_ptr<Kernel> kernel_;
};

}  // namespace fasttok::cpu
