#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/text.h"
#include "group/communicator.h"
#include "group/on_rank.h"
#include "group/store_rendezvous.h"
#include "python/bindings.h"

namespace covey::python {
namespace {

DType element_type(const nb::dlpack::dtype& type) {
  using Code = nb::dlpack::dtype_code;
  switch (static_cast<Code>(type.code)) {
    case Code::Bool: return DType::uint8;
    case Code::Bfloat: return DType::bfloat16;
    case Code::Float: return parse_dtype(cat("float", int{type.bits}));
    case Code::Int: return parse_dtype(cat("int", int{type.bits}));
    case Code::UInt: return parse_dtype(cat("uint", int{type.bits}));
    default: fail("the array's elements are not integers or floats of 16, 32 or 64 bits");
  }
}

/// Keeps an array's memory alive.
struct View {
  nb::ndarray<nb::ro> array;
  Buffer buffer;
  bool is_bool = false;
};

View make_view(nb::handle source, bool writable, bool as_bfloat16) {
  View view;
  if (!nb::try_cast(source, view.array, false) || !view.array.is_valid()) {
    fail("a ", nb::type_name(source.type()).c_str(), " of this kind is no array of numbers that supports DLPack");
  }
  if (nb::ndarray<> other; writable && !nb::try_cast(source, other, false)) fail("the array is read-only; pass a copy");
  std::size_t stride = 1;
  for (std::size_t axis = view.array.ndim(); axis-- > 0 && view.array.size() > 0; stride *= view.array.shape(axis)) {
    if (view.array.shape(axis) > 1 && view.array.stride(axis) != static_cast<std::int64_t>(stride)) {
      fail("the array is transposed or has gaps; make it contiguous");
    }
  }
  view.buffer = {view.array.data(), view.array.size(),
                 as_bfloat16 ? DType::bfloat16 : element_type(view.array.dtype())};
  if (view.array.device_type() != nb::device::cpu::value) view.buffer.device.type = Device::Type::cuda;
  view.is_bool = view.array.dtype() == nb::dtype<bool>();
  return view;
}

Op op_for(const View& view, const std::string& name) {
  const Op op = parse_op(name);
  if (view.is_bool && op != Op::min && op != Op::max) fail("booleans have no ", name, "; use min, max or integers");
  return op;
}

class Call {
 public:
  /// With `wait`, the call is over when this returns, and the progress thread is never woken.
  Call(const Group& group, const Communicator::Prepared& operation, bool wait, std::vector<View> views)
      : views_(std::move(views)) {
    const nb::gil_scoped_release released;
    const net::Call::Kind kind = operation->call.kind;
    if (wait && (kind == net::Call::Kind::all_reduce || kind == net::Call::Kind::barrier)) {
      group.communicator()->run_forgiving(operation, views_.empty() ? Buffer() : views_[0].buffer);
    } else if (wait) {
      group.communicator()->run(operation);
    } else {
      work_ = group.communicator()->start(operation);
    }
  }
  Call(Call&&) noexcept = default;
  Call& operator=(Call&&) = delete;
  ~Call() {
    const nb::gil_scoped_release released;
    work_ = {};
  }

  void wait() { work_.wait(); }
  [[nodiscard]] bool done() const { return work_.done(); }

 private:
  std::vector<View> views_;
  Work work_;
};

// `store` is one of torch.distributed's.
Group join_through_store(GroupOptions options, nb::handle store, const std::string& purpose, std::string own_address) {
  const auto set = [store](const std::string& key, const std::string& value) {
    const nb::gil_scoped_acquire gil;
    store.attr("set")(key, nb::bytes(value.data(), value.size()));
  };
  const auto get = [store](const std::string& key) -> std::optional<std::string> {
    const nb::gil_scoped_acquire gil;
    if (!nb::cast<bool>(store.attr("check")(std::vector{key}))) return std::nullopt;
    const nb::bytes value(store.attr("get")(key));
    return std::string(value.c_str(), value.size());
  };
  options.interrupt = check_signals;
  const nb::gil_scoped_release released;
  options.rendezvous = make_store_rendezvous(options, {set, get}, purpose, std::move(own_address));
  return init(options);
}

}  // namespace

void bind_group(nb::module_& module) {
  const nb::class_<View> view(module, "View");
  module.def("view", &make_view);
  nb::class_<Call>(module, "Call").def("wait", &Call::wait, WithoutGil()).def("done", &Call::done, WithoutGil());
  nb::class_<Group>(module, "Group")
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("is_usable", [](const Group& group) { return group.communicator()->engine().usable(); })
      .def_prop_ro(
          "is_elastic",
          [](const Group& group) { return group.communicator()->job && group.communicator()->job->is_elastic(); })
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("role",
                   [](const Group& group) {
                     return std::array{"worker", "evaluator", "server"}.at(static_cast<int>(group.role()));
                   })
      .def("all_reduce",
           [](const Group& group, const View& values, const std::string& op, bool wait) {
             return Call(group, group.communicator()->all_reduce(values.buffer, op_for(values, op)), wait, {values});
           })
      .def("reduce_scatter",
           [](const Group& group, const View& input, const View& output, const std::string& op, bool wait) {
             return Call(group, group.communicator()->reduce_scatter(input.buffer, output.buffer, op_for(input, op)),
                         wait, {input, output});
           })
      .def("all_gather",
           [](const Group& group, const View& input, const View& output, bool wait) {
             return Call(group, group.communicator()->all_gather(input.buffer, output.buffer), wait, {input, output});
           })
      .def("all_to_all",
           [](const Group& group, const View& input, const View& output, bool wait) {
             return Call(group, group.communicator()->all_to_all(input.buffer, output.buffer), wait, {input, output});
           })
      .def("broadcast",
           [](const Group& group, const View& values, int root, bool wait) {
             return Call(group, group.communicator()->broadcast(values.buffer, root), wait, {values});
           })
      .def("barrier",
           [](const Group& group, bool wait) { return Call(group, group.communicator()->barrier(), wait, {}); })
      .def("send",
           [](const Group& group, const View& values, int to, int tag, bool wait) {
             return Call(group, group.communicator()->send(values.buffer, to, tag), wait, {values});
           })
      .def("receive",
           [](const Group& group, const View& values, int from, int tag, bool wait) {
             return Call(group, group.communicator()->receive(values.buffer, from, tag), wait, {values});
           })
      .def(
          "text_of",
          [](const Group& group, int rank, const std::string& text) {
            return on_rank(group, rank, [&] { return text; });
          },
          WithoutGil())
      .def("subgroup", &Group::subgroup)
      .def("split", &Group::split, WithoutGil())
      .def("abort", &Group::abort, WithoutGil())
      .def("close", &Group::close, WithoutGil());
  module.def("join_through_store", &join_through_store);
}

}  // namespace covey::python
