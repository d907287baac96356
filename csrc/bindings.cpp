#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace nb = nanobind;
using namespace foredraft;
using namespace nb::literals;

NB_MODULE(_kernels, module) {
  using Rows = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  using Row = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  using Logits = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  using Integers = nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu>;

  // A model that is still referenced at exit is not a leak to warn a user about.
  nb::set_leak_warnings(false);

  module.attr("PAGE_SLOTS") = kGroup;
  module.attr("EXPERT_PADDING") = kGroup;
  module.attr("FIXED16_GROUP") = kFixed16Group;
  module.def("instruction_sets", instruction_sets);

  nb::enum_<Format>(module, "Format")
      .value("f32", Format::kF32)
      .value("bf16", Format::kBf16)
      .value("f16", Format::kF16)
      .value("fixed16", Format::kFixed16)
      .value("q4_0", Format::kQ4_0)
      .value("q4_1", Format::kQ4_1)
      .value("q5_0", Format::kQ5_0)
      .value("q5_1", Format::kQ5_1)
      .value("q8_0", Format::kQ8_0)
      .value("q2_k", Format::kQ2K)
      .value("q3_k", Format::kQ3K)
      .value("q4_k", Format::kQ4K)
      .value("q5_k", Format::kQ5K)
      .value("q6_k", Format::kQ6K)
      .value("iq4_nl", Format::kIq4Nl)
      .value("iq4_xs", Format::kIq4Xs)
      .value("mxfp4", Format::kMxfp4)
      .value("coded", Format::kCoded);

  nb::enum_<Sight>(module, "Sight")
      .value("causal", Sight::kCausal)
      .value("earlier", Sight::kEarlier)
      .value("text", Sight::kText)
      .value("block", Sight::kBlock);

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("gelu_erf", Activation::kGeluErf)
      .value("relu", Activation::kRelu)
      .value("sigmoid", Activation::kSigmoid)
      .value("identity", Activation::kIdentity);

  nb::class_<Runtime>(module, "Runtime")
      .def(nb::new_([](const std::string& set, Index threads) { return std::make_shared<Runtime>(set, threads); }))
      .def_prop_ro("instruction_set", [](const Runtime& runtime) { return runtime.kernels.name; })
      .def_prop_ro("fixed16_is_faster", [](const Runtime& runtime) { return runtime.kernels.fixed16_is_faster; })
      .def_prop_ro("threads", [](const Runtime& runtime) { return runtime.pool.size(); });

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::shared_ptr<Runtime>, Format, Index, Index, float, const std::vector<int>&>(), "runtime"_a,
           "format"_a, "outputs"_a, "inputs"_a, "unit"_a = 1.f, "codebook"_a = std::vector<int>())
      .def_prop_ro("bytes", &Matrix::bytes)
      .def_prop_ro("outputs", [](const Matrix& matrix) { return matrix.view().outputs; })
      .def(
          "fill",
          [](Matrix& matrix, Index first_output, Format format, const Rows& rows,
             const std::optional<Row>& importance) {
            const nb::gil_scoped_release released;
            matrix.fill(first_output, rows.shape(0), format, static_cast<const std::byte*>(rows.data()), rows.nbytes(),
                        importance ? std::span(importance->data(), importance->size()) : std::span<const float>());
          },
          "first_output"_a, "format"_a, "rows"_a, "importance"_a = nb::none());

  nb::class_<KvPages>(module, "KvPages")
      .def(nb::init<std::shared_ptr<Runtime>>())
      .def("add_group", &KvPages::add_group)
      .def("add_state", &KvPages::add_state)
      .def("add_recurrent", &KvPages::add_recurrent)
      .def("page_bytes", &KvPages::page_bytes)
      .def("open", &KvPages::open, Unlocked())
      .def("drop", &KvPages::drop, Unlocked())
      .def("copy_page", &KvPages::copy_page, Unlocked())
      .def("copy_slots", &KvPages::copy_slots, Unlocked());

  nb::class_<Columns>(module, "Columns").def(nb::init<Index, Index, Index>());

  using Floats = std::vector<float>;
  nb::class_<Routing>(module, "Routing").def(nb::init<Index, Index, bool, bool, Floats, Floats>());
  nb::class_<Projection>(module, "Projection").def(nb::init<std::shared_ptr<Matrix>, Floats>());
  nb::class_<Clamp>(module, "Clamp").def(nb::init<float, float>());
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<std::shared_ptr<Runtime>, Routing, Projection, Projection, Projection, Activation, Clamp>());

  nb::class_<RecurrentPlace>(module, "RecurrentPlace").def(nb::init<Index, Index>());
  nb::class_<RecurrenceShape>(module, "RecurrenceShape").def(nb::init<Index, Index, Index, Index, bool>());
  nb::class_<Convolution>(module, "Convolution")
      .def(nb::init<Index, const Floats&, Floats, Activation>())
      .def_prop_ro("state_bytes", &Convolution::state_bytes)
      .def_prop_ro("row_bytes", &Convolution::row_bytes);
  nb::class_<Recurrence>(module, "Recurrence")
      .def(nb::init<RecurrenceShape, const Floats&, Floats, Floats>())
      .def_prop_ro("state_bytes", &Recurrence::state_bytes)
      .def_prop_ro("row_bytes", &Recurrence::row_bytes);

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Runtime>, std::shared_ptr<KvPages>>())
      .def("add_buffer", &Program::add_buffer)
      .def("embed", &Program::embed)
      .def("normalize", &Program::normalize)
      .def("linear", &Program::linear)
      .def("rotate", &Program::rotate, "source"_a, "out"_a, "head_dim"_a, "frequencies"_a, "scale"_a,
           "at_root"_a = false)
      .def("store_kv", &Program::store_kv)
      .def("attend", &Program::attend, "queries"_a, "out"_a, "state"_a, "scale"_a, "sinks"_a = Floats(),
           "sight"_a = Sight::kCausal, "start"_a = 0)
      .def("mix_experts", &Program::mix_experts)
      .def("convolve", &Program::convolve)
      .def("recur", &Program::recur, "queries"_a, "keys"_a, "values"_a, "times"_a, "strengths"_a.none(), "out"_a,
           "recurrence"_a, "place"_a)
      .def("regroup", &Program::regroup)
      .def("activate", &Program::activate, "source"_a, "out"_a, "activation"_a, "gate"_a = nb::none())
      .def("scale", &Program::scale, "source"_a, "out"_a, "factors"_a, "period"_a, "addend"_a = nb::none())
      .def("keep_wanted", &Program::keep_wanted)
      .def("set_head", &Program::set_head)
      .def("set_coarse_head", &Program::set_coarse_head)
      .def(
          "run",
          [](Program& program, nb::handle batch, const Logits& logits) {
            const auto array = [&](const char* name) {
              Integers values;
              if (!nb::try_cast(batch.attr(name), values, false)) throw nb::type_error("a batch holds int64 arrays");
              return std::vector<Index>(values.data(), values.data() + values.size());
            };
            const BatchArrays arrays{array("tokens"),      array("want"),        array("row_starts"),
                                     array("lengths"),     array("parents"),     array("parent_starts"),
                                     array("page_tables"), array("page_starts"), array("steps"),
                                     array("step_starts"), array("shortlist")};
            const nb::gil_scoped_release released;
            program.run(arrays, logits.data(), logits.size());
          },
          "batch"_a, "logits"_a.noconvert());
}
