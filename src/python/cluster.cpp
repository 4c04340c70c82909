#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "covey/follower.h"
#include "python/bindings.h"
#include "store/cache.h"
#include "strategy/recovery.h"

namespace covey::python {
namespace {

using TwoParts = std::pair<nb::bytes, nb::bytes>;

nb::bytes as_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }
std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

TwoParts recover(Recovery& recovery, const std::function<TwoParts(bool)>& describe) {
  std::string both;
  {
    const nb::gil_scoped_release released;
    both = recovery.recover([&](bool for_newcomer) {
      const nb::gil_scoped_acquire gil;
      const TwoParts parts = describe(for_newcomer);
      // Either part may be longer than the 4 GiB that put_text() can count.
      std::string joined = Writer().put<std::uint64_t>(parts.first.size()).bytes();
      joined.append(view_of(parts.first)).append(view_of(parts.second));
      return joined;
    });
  }
  Reader reader(both);
  const std::string_view first = reader.get_raw(reader.get<std::uint64_t>());
  return {as_bytes(first), as_bytes(reader.rest())};
}

void bind_cache(nb::module_& module) {
  using store::ignite::Part;
  nb::class_<Part>(module, "Part")
      .def_ro("is_whole", &Part::is_whole)
      .def("__len__", [](const Part& part) { return part.rows.size(); })
      .def("fields", [](const Part& part, std::size_t row, bool of_key) {
        std::vector<std::tuple<std::string, std::string, bool, nb::bytes>> fields;
        for (const auto& field : of_key ? part.rows.at(row).key : part.rows.at(row).value)
          fields.emplace_back(field.name, field.dtype ? name_of(*field.dtype) : "", field.is_array,
                              as_bytes(field.bytes));
        return fields;
      });
  module.def("read_cache", [](const std::string& source) { return store::ignite::Cache(source).read(); }, WithoutGil());
}

}  // namespace

void bind_cluster(nb::module_& module) {
  using Path = std::filesystem::path;
  nb::class_<Recovery>(module, "Recovery")
      .def("must_recover", &Recovery::must_recover)
      .def("is_current", &Recovery::is_current)
      .def("restorable_steps", &Recovery::restorable_steps)
      .def("secure", &Recovery::secure, WithoutGil())
      .def("take_part", &Recovery::take_part);
  module.def("recover", &recover);
  nb::class_<Follower>(module, "Follower")
      .def("__init__", [](Follower* self, const Path& folder) { new (self) Follower(folder, check_signals); })
      .def(
          "next",
          [](Follower& follower, double patience) -> std::optional<std::pair<Path, std::int64_t>> {
            const auto checkpoint = follower.next(patience);
            if (!checkpoint) return std::nullopt;
            return std::pair(checkpoint->folder, checkpoint->step);
          },
          WithoutGil())
      .def("export_if_best", &Follower::export_if_best, WithoutGil());
  bind_cache(module);
}

}  // namespace covey::python
