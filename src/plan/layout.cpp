#include "plan/layout.h"

#include <fnmatch.h>

#include "base/text.h"
#include "plan/shares.h"

namespace covey::plan {
namespace {

using Kind = Weight::Kind;

Placement parse_placement(const Mesh& mesh, const std::string& text) {
  const auto words = split(text + " ", ':');
  const auto choice = parse_choice<Choice>("choice", trim(words[0]), kChoiceNames);
  if (words.size() > (splits(choice) ? 2 : 1)) fail("only columns and rows take an axis, and only one");
  if (!splits(choice)) return {choice};
  return {choice, static_cast<std::uint8_t>(mesh.axis_named(words.size() == 2 ? trim(words[1]) : Mesh::kModelAxis))};
}

void check_fits(const Weight& weight, Choice choice) {
  if (!has_factors(choice)) return;
  if (weight.kind == Kind::other)
    fail(weight.name, " is not the weight of a plain linear or embedding layer in float32 or float64");
  if (weight.is_transposed && splits(choice))
    fail(weight.label(), " is a Conv1D, which can send factors but cannot be split");
  if (weight.kind == Kind::embedding && choice == Choice::columns)
    fail(weight.label(), " is an embedding, which splits by rows");
}

void apply_layout(const Model& model, const TrainingOptions& options, Plan& plan) {
  std::vector<const std::string*> placed_by(model.size());
  const auto is_wild = [](const std::string& name) { return name.find_first_of("*?[") != std::string::npos; };
  auto layout = options.layout;
  std::ranges::stable_partition(layout, is_wild, &std::pair<std::string, std::string>::first);  // Plain names win.
  for (const auto& [pattern, text] : layout) try {
      const Placement placement = parse_placement(plan.mesh, text);
      const auto matches = [&](const std::string& name) {
        return !name.empty() && fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
      };
      std::vector<std::string> layers;
      bool found = false;
      for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
        const Weight& weight = model[parameter];
        if (weight.kind != Kind::other) layers.push_back(weight.label());
        // A pattern such as "blocks.*" means those parameters that can do as it says.
        const bool by_own_name = weight.kind != Kind::other || !has_factors(placement.choice)
                                     ? matches(weight.name)
                                     : weight.name == pattern || weight.name == pattern + ".weight";
        if (!by_own_name && !matches(weight.layer)) continue;
        found = true;
        check_fits(weight, placement.choice);
        if (weight.kind == Kind::other && splits(plan.placements[parameter].choice))
          continue;  // A bias stays with its layer.
        if (placed_by[parameter] != nullptr && is_wild(*placed_by[parameter]) == is_wild(pattern) &&
            plan.placements[parameter] != placement) {
          fail(weight.label(), " has another choice from '", *placed_by[parameter], "'");
        }
        placed_by[parameter] = &pattern;
        plan.place(model, parameter, placement);
      }
      if (!found)
        fail("no layer has that name; the linear and embedding layers, with tied ones under one name, are ",
             layers.empty() ? "none" : join(layers));
    } catch (const Error& error) {
      fail("layout '", pattern, "' = '", text, "': ", error.what());
    }
}

std::optional<std::size_t> next_linear(const Model& model, std::size_t parameter) {
  for (std::size_t next = parameter + 1; next < model.size(); ++next) {
    if (model[next].kind == Kind::linear && !model[next].is_transposed) return next;
  }
  return std::nullopt;
}

void split_in_order(const Model& model, Plan& plan, bool only_meta) {
  const auto axis = static_cast<std::uint8_t>(plan.mesh.axis_named(Mesh::kModelAxis));
  const auto is_free = [&](std::size_t parameter) {
    return !model[parameter].tied && !model[parameter].is_transposed && !splits(plan.placements[parameter].choice) &&
           (model[parameter].is_meta || !only_meta);
  };
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    const Weight& weight = model[parameter];
    if (weight.kind == Kind::other || !is_free(parameter)) continue;
    const auto next = next_linear(model, parameter);
    if (weight.kind == Kind::embedding) {
      plan.place(model, parameter, {Choice::rows, axis});
    } else if (next && is_free(*next) && model[*next].columns == weight.rows) {
      plan.place(model, parameter, {Choice::columns, axis});
      plan.place(model, *next, {Choice::rows, axis});
    } else if (weight.is_meta) {
      plan.place(model, parameter, {weight.rows > weight.columns ? Choice::columns : Choice::rows, axis});
    }
  }
}

// Guesses pairs from the order of the layers. A wrong guess costs time, but changes no result.
void pair_neighbours(const Model& model, Plan& plan) {
  for (std::size_t parameter = 0; parameter < model.size(); ++parameter) {
    Placement& placement = plan.placements[parameter];
    const auto next = next_linear(model, parameter);
    if (model[parameter].kind != Kind::linear || placement.choice != Choice::columns || !next) continue;
    placement.paired = plan.placements[*next] == Placement{Choice::rows, placement.axis} &&
                       model[*next].columns == model[parameter].rows;
  }
}

}  // namespace

bool is_hybrid(const TrainingOptions& options) { return lower(options.strategy) == "hybrid"; }
bool adds_gradients(Combine combine) { return combine != Combine::min && combine != Combine::max; }

bool is_laid_out(const Model& model, const TrainingOptions& options) {
  return !options.layout.empty() || !trim(options.mesh).empty() ||
         (is_hybrid(options) && std::ranges::any_of(model, &Weight::is_meta));
}

Plan lay_out(const Model& model, const TrainingOptions& options, int workers) {
  Plan plan{{options.mesh, workers}, normalise_shares(options.shares, workers), std::vector<Placement>(model.size())};
  const bool has_mesh = !trim(options.mesh).empty();
  apply_layout(model, options, plan);
  const bool is_all_data = plan.mesh.axes() == 1 && plan.mesh.has_axis("data");
  if (options.layout.empty() && !is_all_data && !plan.mesh.has_axis(Mesh::kModelAxis)) {
    fail("mesh '", options.mesh,
         "' has no axis named model; give it one, or a layout that names its axes, as in columns:AXIS");
  }
  if (options.layout.empty() && is_laid_out(model, options) && plan.mesh.has_axis(Mesh::kModelAxis)) {
    if (!is_hybrid(options)) fail("mesh '", options.mesh, "' has a model axis, but only strategy hybrid splits layers");
    if (!adds_gradients(options.combine)) fail("combine = min or max cannot be used with split layers");
    split_in_order(model, plan, !has_mesh);
  }
  for (Placement& placement : plan.placements) {
    if (workers == 1 || (splits(placement.choice) && plan.mesh.size(placement.axis) == 1)) placement = {};
  }
  pair_neighbours(model, plan);
  return plan;
}

}  // namespace covey::plan
