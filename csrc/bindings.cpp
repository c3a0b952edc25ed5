// The engine's Python face. Addresses arrive as integers from fasttok/engine, which owns and
// checks the tensors, so the extension needs no torch and serves every version of it.
// This is built as fasttok._cpu, and again as fasttok._cuda, so that the CPU never loads CUDA.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#ifdef FASTTOK_CUDA
#include "cuda/engine.h"
#else
#include "cpu/engine.h"
#include "cpu/operation.h"
#endif

namespace py = pybind11;

namespace fasttok {
namespace {

using Table = py::array_t<int64_t, py::array::c_style>;

// Reads the fields of one of the dataclasses of fasttok/engine/plan.py.
class Fields {
 public:
  explicit Fields(py::handle op) : op_(op) {}

  template <class Value = int>
  Value get(const char* name) const {
    return op_.attr(name).cast<Value>();
  }
  int operator[](const char* name) const { return get(name); }
  const float* tensor(const char* name) const {
    if (op_.attr(name).is_none()) return nullptr;
    return reinterpret_cast<const float*>(op_.attr(name).attr("data_ptr")().cast<uintptr_t>());
  }
  int size(const char* name, int axis) const {
    return op_.attr(name).attr("size")(axis).cast<int>();
  }

 private:
  py::handle op_;
};

Product read_product(const Fields& f) {
  return Product{f["input"],
                 f["residual"],
                 f["output"],
                 f["activated"],
                 f.size("weight", 2),
                 f.size("weight", 1),
                 f["stride"],
                 f["dilation"],
                 f.size("weight", 0),
                 static_cast<Activation>(f["activation"]),
                 f.get<bool>("replicate"),
                 f.get<bool>("exact"),
                 f.tensor("weight"),
                 f.tensor("bias")};
}

Op read_op(py::handle op) {
  const Fields f(op);
  const auto kind = py::type::handle_of(op).attr("__name__").cast<std::string>();
  if (kind == "Product") return read_product(f);
  if (kind == "Conv") {
    const Fields p(op.attr("prologue"));
    const Prologue prologue{static_cast<Function>(p["function"]), p.tensor("frequency"),
                            p.tensor("gain"), p.tensor("filters")};
    return Conv{read_product(f), f["before"], f.get<bool>("reflect"), prologue};
  }
  if (kind == "Recurrence") {
    return Recurrence{f["gates"],
                      f["residual"],
                      f["output"],
                      f["column"],
                      f.size("weight", 1),
                      f.size("weight", 0),
                      f.get<bool>("reverse"),
                      f.tensor("weight")};
  }
  if (kind == "Norm") {
    return Norm{f["input"],         f["output"],     f.size("weight", 0), f.get<float>("epsilon"),
                f.tensor("weight"), f.tensor("bias")};
  }
  if (kind == "Attention") {
    return Attention{f["input"],  f["output"],      f["heads"], 2 * f.size("turns", 0),
                     f["window"], f.tensor("turns")};
  }
  if (kind == "Upsample") {
    return Upsample{f["input"], f["output"], f.size("weight", 2), f.size("weight", 1),
                    f.tensor("weight")};
  }
  if (kind == "Pick") {
    return Pick{f["scores"],           f["input"],          f["codes"],
                f["remainder"],        f["column"],         f.size("codebook", 0),
                f.size("codebook", 1), f.tensor("codebook")};
  }
  if (kind == "Gather") {
    return Gather{f["codes"],
                  f["output"],
                  f["column"],
                  f.size("codebooks", 0),
                  f.size("codebooks", 1),
                  f.size("codebooks", 2),
                  f.tensor("codebooks")};
  }
  throw py::value_error("unknown operation " + kind);
}

Plan read_plan(py::handle source) {
  const Fields f(source);
  Plan plan{f.get<std::vector<int>>("frame_values"), {}, f["input"], f["output"]};
  for (py::handle op : source.attr("ops")) plan.ops.push_back(read_op(op));
  return plan;
}

std::span<const Segment> read_segments(const Table& table) {
  static_assert(sizeof(Segment) == 4 * sizeof(int64_t));
  if (table.ndim() != 2 || table.shape(1) != 4) throw py::value_error("segments must be [n, 4]");
  return {reinterpret_cast<const Segment*>(table.data()), static_cast<size_t>(table.shape(0))};
}

// `last` is the CPU's number of threads, or the handle of a CUDA stream.
template <class Engine, class Last>
void step(Engine& engine, const Table& table, uintptr_t input, uintptr_t output, uintptr_t last) {
  const auto segments = read_segments(table);
  const py::gil_scoped_release released;
  engine.step(segments, reinterpret_cast<void*>(input), reinterpret_cast<void*>(output),
              (Last)last);
}

}  // namespace
}  // namespace fasttok

#ifdef FASTTOK_CUDA
PYBIND11_MODULE(_cuda, module) {
  using fasttok::cuda::Engine;
  module.def("why_unusable", fasttok::cuda::why_unusable);
  py::class_<Engine>(module, "Engine", py::module_local())
      .def(py::init([](py::handle source, bool fast, int64_t scratch_bytes, py::handle tuning) {
        const fasttok::Plan plan = fasttok::read_plan(source);
        const fasttok::Fields f(tuning);
        const fasttok::cuda::Options options{.fast = fast,
                                             .scratch_bytes = scratch_bytes,
                                             .max_frames = f["max_frames"],
                                             .multiprocessors = f["multiprocessors"],
                                             .fuse = f.get<bool>("fuse"),
                                             .share_scratch = f.get<bool>("share_scratch")};
        const py::gil_scoped_release released;
        return std::make_unique<Engine>(plan, options);
      }))
      .def_property_readonly("max_frames", &Engine::max_frames)
      .def_property_readonly("state_values", &Engine::state_values)
      .def("step", fasttok::step<Engine, void*>);
}
#else
PYBIND11_MODULE(_cpu, module) {
  using fasttok::cpu::Engine;
  module.def("instruction_sets", fasttok::cpu::instruction_sets);
  py::class_<Engine>(module, "Engine")
      .def(py::init([](py::handle source, const std::string& set, int max_frames, int threads) {
        const fasttok::Plan plan = fasttok::read_plan(source);
        const py::gil_scoped_release released;
        return std::make_unique<Engine>(plan, set, max_frames, threads);
      }))
      .def_property_readonly("state_values", &Engine::state_values)
      .def("step", fasttok::step<Engine, int>);

  using fasttok::cpu::Operation;
  py::class_<Operation>(module, "Operation")
      .def(py::init([](py::handle source, const std::string& set, int threads) {
        const fasttok::Plan plan = fasttok::read_plan(source);
        const py::gil_scoped_release released;
        return std::make_unique<Operation>(plan, set, threads);
      }))
      .def("run", [](const Operation& op, uintptr_t input, uintptr_t output, int frames,
                     int threads) {
        const py::gil_scoped_release released;
        op.run(reinterpret_cast<void*>(input), reinterpret_cast<void*>(output), frames, threads);
      });
}
#endif
