#include "attention.cuh"
#include "engine.h"
#include "framewise.cuh"
#include "product.cuh"
#include "unit.cuh"

namespace fasttok::cuda {
namespace {

Kernel* new_kernel(Context& c, const Plan& p, const Product& op) {
  return new ProductKernel(c, p, op);
}
Kernel* new_kernel(Context& c, const Plan& p, const Norm& op) { return new NormKernel(c, p, op); }
Kernel* new_kernel(Context& c, const Plan& p, const Attention& op) {
  return new AttentionKernel(c, p, op);
}
Kernel* new_kernel(Context& c, const Plan& p, const Upsample& op) {
  return new UpsampleKernel(c, p, op);
}
Kernel* new_kernel(Context& c, const Plan& p, const Pick& op) { return new PickKernel(c, p, op); }
Kernel* new_kernel(Context& c, const Plan& p, const Gather& op) {
  return new GatherKernel(c, p, op);
}
template <class Other>
Kernel* new_kernel(Context&, const Plan&, const Other&) {
  throw std::invalid_argument("it has layers that are not causal");
}

std::vector<std::unique_ptr<Kernel>> make_kernels(Context& context, const Plan& plan, bool fuse) {
  std::vector<std::unique_ptr<Kernel>> kernels;
  for (int i = 0; i < static_cast<int>(plan.ops.size());) {
    context.scratch.next_kernel();
    if (const std::optional<Unit> unit = fuse ? find_unit(context, plan, i) : std::nullopt) {
      kernels.emplace_back(new UnitKernel(context, plan, *unit));
      i += unit->ops();
    } else {
      const auto make = [&](const auto& op) { return new_kernel(context, plan, op); };
      kernels.emplace_back(std::visit(make, plan.ops[i++]));
    }
  }
  return kernels;
}

}  // namespace

std::string why_unusable() {
  try {
    if (device_attribute(cudaDevAttrComputeCapabilityMajor) < 8) {
      return "it needs a GPU of compute capability 8.0 or later";
    }
    allow_all_shared_memory(describe_step);  // fails if this build has no code for the device
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

struct Engine::Parts {
  Context context;
  const int64_t input_bytes, output_bytes;  // a frame
  int max_frames = 0;
  void *input = nullptr, *output = nullptr;
  std::vector<Graph> graphs = {};  // graph i serves up to 2^i frames
  const Event last_step = new_event();
};

Engine::Engine(const Plan& plan, const Options& options)
    : parts_(new Parts{
          Context{options.fast,
                  options.multiprocessors ? options.multiprocessors
                                          : device_attribute(cudaDevAttrMultiProcessorCount),
                  Scratch(plan)},
          int64_t{4} * plan.frame_values[plan.input],
          int64_t{4} * plan.frame_values[plan.output]}) {
  Context& context = parts_->context;
  Scratch& scratch = context.scratch;
  const auto kernels = make_kernels(context, plan, options.fuse);
  scratch.next_kernel();
  const int output = scratch.read(plan.output);

  // With Mimi's 2 rows a frame, the Transformer's narrowest product then fills the device once.
  const int wanted = options.max_frames ? options.max_frames : 32 * context.multiprocessors;
  const int64_t fitting = options.scratch_bytes / scratch.frame_bytes();
  const int frames = std::max<int64_t>(std::min<int64_t>(wanted, fitting), 1);
  scratch.allocate_for(frames, options.share_scratch);
  parts_->max_frames = frames;
  parts_->input = scratch.sink(plan.input).floats, parts_->output = scratch.at(output);
  context.step = {context.keep<Counts>(1), context.keep<Run>(frames), context.keep<int>(frames),
                  context.keep<int>(frames)};

  for (int64_t size = 1; size < 2 * int64_t{frames}; size *= 2) {
    parts_->graphs.push_back(capture(context.stream.get(), [&] {
      for (const auto& kernel : kernels) kernel->enqueue(context, std::min<int64_t>(size, frames));
    }));
  }
  context.finish();
}

Engine::~Engine() { cudaEventSynchronize(parts_->last_step.get()); }

int Engine::max_frames() const { return parts_->max_frames; }

int64_t Engine::state_values() const {
  return 2 * parts_->context.tail_words + parts_->context.ring_words;
}

void Engine::step(std::span<const Segment> segments, const void* input, void* output,
                  void* stream_handle) {
  const Parts& parts = *parts_;
  int64_t frames = 0;
  for (const Segment& segment : segments) {
    if (segment.frames < 1 || segment.frames > parts.max_frames - frames) {
      throw std::invalid_argument("a segment is empty, or the step is too large");
    }
    frames += segment.frames;
  }
  if (frames == 0) return;

  const auto stream = static_cast<cudaStream_t>(stream_handle);
  check(cudaStreamWaitEvent(stream, parts.last_step.get(), 0));  // it had the same scratch memory
  const int64_t tail_words = parts.context.tail_words;
  StepArguments a{parts.context.step, {}, {}};
  int waiting = 0;
  for (const Segment& segment : segments) {
    const int64_t current = segment.steps % 2;
    a.runs[waiting++] = {segment.state + current * tail_words,
                         segment.state + (1 - current) * tail_words,
                         segment.state + 2 * tail_words,
                         segment.position,
                         a.counts.frames,
                         static_cast<int>(segment.frames),
                         a.counts.pieces};
    a.counts.frames += segment.frames;
    a.counts.runs += 1;
    a.counts.pieces += ceil_div(segment.frames, kPieceFrames);
    if (waiting == StepArguments::kMaxRuns || a.counts.frames == frames) {
      launch(describe_step, {std::exchange(waiting, 0), 64}, stream, a);
    }
  }

  const auto copy = [&](void* to, const void* from, int64_t frame_bytes) {
    check(cudaMemcpyAsync(to, from, frames * frame_bytes, cudaMemcpyDeviceToDevice, stream));
  };
  copy(parts.input, input, parts.input_bytes);
  check(cudaGraphLaunch(parts.graphs[std::bit_width<uint64_t>(frames - 1)].get(), stream));
  copy(output, parts.output, parts.output_bytes);
  check(cudaEventRecord(parts.last_step.get(), stream));
}

}  // namespace fasttok::cuda
