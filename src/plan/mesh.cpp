#include "plan/mesh.h"

#include <numeric>

#include "base/text.h"

namespace covey::plan {

Mesh::Mesh(std::string_view text, int workers) {
  double places = 1;
  for (const std::string& axis : split(trim(text).empty() ? cat(kModelAxis, ":", workers) : lower(text), ',')) {
    const auto words = split(axis, ':');
    const int size = words.size() == 2 ? parse_number<int>(words[1]).value_or(0) : 0;
    if (size < 1 || trim(words[0]).empty()) {
      fail("mesh '", text, "' has the axis '", trim(axis), "'; each needs a name and a size, as in data:2,model:2");
    }
    if (has_axis(trim(words[0]))) fail("mesh '", text, "' has two axes named ", trim(words[0]));
    if (names_.size() == kMaxAxes) fail("mesh '", text, "' has more than ", kMaxAxes, " axes");
    names_.emplace_back(trim(words[0]));
    sizes_.push_back(size);
    places *= size;
  }
  if (places != workers) {
    fail("mesh '", text, "' has ", places, " places, but there are ", workers,
         " workers; its sizes must multiply to that");
  }
}

bool Mesh::has_axis(std::string_view name) const { return std::ranges::count(names_, name) > 0; }

int Mesh::axis_named(std::string_view name) const { return parse_choice<int>("mesh axis", name, names_); }

int Mesh::stride(int axis) const {
  return std::accumulate(sizes_.begin() + axis + 1, sizes_.end(), 1, std::multiplies<>());
}

std::vector<int> Mesh::line(int axis, int rank) const {
  std::vector<int> ranks(size(axis));
  for (int at = 0; at < size(axis); ++at) ranks[at] = rank + (at - coordinate(axis, rank)) * stride(axis);
  return ranks;
}

}  // namespace covey::plan
