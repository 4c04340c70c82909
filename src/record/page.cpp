#include "base/text.h"
#include "plan/words.h"
#include "record/html.h"

namespace covey::record {
namespace {

std::string curves(const History& run) {
  constexpr std::size_t kMaxCharts = 24;
  std::vector<std::pair<std::string, Row>> charts = {{"Loss", {}}, {"Accuracy", {}}};
  for (const auto& [name, points] : run.curves) {
    if (lower(name).find("loss") != std::string::npos) {
      charts[0].second.push_back(name);
    } else if (lower(name).find("accuracy") != std::string::npos) {
      charts[1].second.push_back(name);
    } else if (charts.size() < kMaxCharts && name != kSecondsPerStep && name != kFractionDone) {
      charts.push_back({name == kLearningRate       ? "Learning rate"
                        : name == kSamplesPerSecond ? "Samples a second"
                                                    : name,
                        {name}});
    }
  }
  std::string html;
  for (const auto& [title, names] : charts) html += names.empty() ? "" : chart_of(run, title, names);
  return cat("<div class=charts>", html, "</div>",
             charts[0].second.empty() ? remark("No loss was logged. Give it to the optimizer's set_loss().") : "");
}

std::string times(const History& run) {
  std::vector<Row> rows;
  for (const auto& [worker, effort] : run.efforts) {
    const std::array shares = {effort.share_of(&Effort::compute), effort.share_of(&Effort::transfer),
                               effort.share_of(&Effort::waiting)};
    rows.push_back({escaped(worker), bar_of({shares[0], shares[1], shares[2]}), percent(shares[0]), percent(shares[1]),
                    percent(shares[2]), fixed(effort.steps, 0),
                    plan::milliseconds(effort.seconds() / std::max(1.0, effort.steps)),
                    run.peak_memory.contains(worker) ? plan::amount(run.peak_memory.at(worker)) : ""});
  }
  if (rows.empty()) return remark("No times are on record.");
  return table_of({"Worker", "", "<span class=legend><i class=c0></i></span>Compute",
                   "<span class=legend><i class=c1></i></span>Transfer",
                   "<span class=legend><i class=c2></i></span>Waiting", "Steps", "Each", "Peak memory"},
                  rows);
}

std::string links(const History& run) {
  std::vector<std::pair<net::Traffic::key_type, double>> busiest(run.traffic.begin(), run.traffic.end());
  std::ranges::stable_sort(busiest, std::greater<>(), [](const auto& link) { return link.second; });
  std::vector<Row> rows;
  rows.reserve(busiest.size());
  for (const auto& [link, bytes] : busiest) {
    rows.push_back({escaped(link.first), escaped(link.second), bar_of({bytes / std::max(1.0, busiest[0].second)}),
                    plan::amount(bytes), plan::link_rate(bytes / std::max(run.seconds, 1e-3))});
  }
  if (rows.empty()) return remark("Nothing was sent.");
  return table_of({"From", "To", "", "Sent", "Mean rate"}, rows) +
         remark("Workers on one host also read and write each other's memory in place, which is not counted.");
}

std::string plan_of(const History& run) {
  if (run.plan.empty()) return remark("No plan is on record. Only auto, hybrid and allreduce have one.");
  std::vector<Row> rows;
  rows.reserve(run.layers.size());
  for (const LayerPlan& layer : run.layers)
    rows.push_back({escaped(layer.layer), escaped(layer.choice), layer.bytes > 0 ? plan::amount(layer.bytes) : ""});
  return cat("<p>The ", escaped(run.plan), ". ", escaped(run.plan_verdict), " ", escaped(run.plan_advice),
             "</p><details><summary class=soft>Each layer</summary>",
             table_of({"Layer", "Sent as", "Between hosts, each step"}, rows), "</details>");
}

std::string happenings(const History& run) {
  std::vector<Row> rows;
  rows.reserve(run.happenings.size());
  for (const auto& [seconds, step, text] : run.happenings)
    rows.push_back({duration(seconds), cat(step), escaped(text)});
  if (rows.empty()) return remark("None are on record.");
  std::ranges::reverse(rows);
  return table_of({"Time", "Step", "The latest first"}, rows);
}

}  // namespace

std::string sections_of(const History& run) {
  std::string facts = cat(run.steps, " steps in ", duration(run.seconds));
  if (!run.workers.empty())
    facts += cat(" on ", counted(std::ssize(run.workers), "worker"), ", with strategy ", run.strategy);
  return cat(remark(escaped(facts)), "<p id=verdict>", escaped(verdict_on(run)), "</p>\n",
             section("curves", "Learning", curves(run)), section("times", "Where each worker's time goes", times(run)),
             section("links", "Traffic", links(run)), section("plan", "Plan", plan_of(run)),
             section("happenings", "Joins and failures", happenings(run)));
}

std::string page_of(const History& run, const std::string& title) {
  return cat(head_of(escaped(title)),
             "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">",
             "<h1>", escaped(title), "</h1>", sections_of(run), "</html>\n");
}

}  // namespace covey::record
