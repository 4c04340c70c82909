#include <span>

#include "base/text.h"
#include "plan/words.h"
#include "record/html.h"

namespace covey::record {
namespace {

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --ink: #1d2329; --soft: #5d6873; --line: #e1e5e9; --paper: #fff; --panel: #f3f6f8 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6eaee; --soft: #9ba6b1; --line: #333b43; --paper: #15191d; --panel: #1f252b }
}
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1000px;
       margin: 0 auto; padding: 20px 24px 40px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 18px; margin: 26px 0 8px } h3 { font-size: 15px; margin: 0 }
p { margin: 4px 0 8px } .soft, th, .legend { color: var(--soft) }
#verdict { font-size: 17px; background: var(--panel); border-left: 4px solid #2a78c5; padding: 12px 16px; margin: 14px 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); gap: 16px 24px }
figure { margin: 0 } svg { width: 100% }
text { font-size: 12px; fill: var(--soft) } .x { text-anchor: middle } .y { text-anchor: end; dominant-baseline: middle }
.grid { stroke: var(--line) } circle { fill: var(--c) }
polyline { fill: none; stroke: var(--c); stroke-width: 2; stroke-linejoin: round }
.c0 { --c: #2a78c5 } .c1 { --c: #e08a1e } .c2 { --c: #c8454f } .c3 { --c: #2f9e78 } .c4 { --c: #8a63c7 } .c5 { --c: #7d8791 }
.legend span { margin-right: 16px; display: inline-block } .legend b { color: var(--ink) }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; background: var(--c) }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; font-weight: normal; padding: 4px 16px 4px 0; border-bottom: 1px solid var(--line); white-space: nowrap }
#happenings td:last-child { white-space: normal; width: 100% }
.bar { display: flex; height: 14px; width: 38vw; max-width: 400px } .bar i { background: var(--c) }
)";

using Row = std::vector<std::string>;

// The cells are HTML. A long table is cut off after its first rows.
std::string table_of(const Row& headings, const std::vector<Row>& rows) {
  constexpr std::size_t kMaxRows = 256;
  std::string html = cat("<table><tr><th>", join(headings, "<th>"));
  for (const Row& row : std::span(rows).first(std::min(rows.size(), kMaxRows)))
    html += cat("\n<tr><td>", join(row, "<td>"));
  return cat(html, "</table>",
             rows.size() > kMaxRows ? cat("<p class=soft>And ", rows.size() - kMaxRows, " more.</p>") : "");
}

std::string bar_of(std::initializer_list<double> shares) {
  std::string html = "<div class=bar>";
  for (int colour = 0; const double share : shares)
    html += cat("<i class=c", colour++, " style='width:", fixed(100 * share, 1), "%'></i>");
  return html + "</div>";
}

std::string section(std::string_view id, std::string_view heading, const std::string& body) {
  return cat("<section id=", id, "><h2>", heading, "</h2>", body, "</section>\n");
}

std::string remark(std::string_view text) { return cat("<p class=soft>", text, "</p>"); }

std::string curves(const History& run) {
  constexpr std::size_t kMaxCharts = 24;
  std::vector<std::pair<std::string, Row>> charts = {{"Loss", {}}, {"Accuracy", {}}};
  for (const auto& [name, points] : run.curves) {
    if (lower(name).find("loss") != std::string::npos) {
      charts[0].second.push_back(name);
    } else if (lower(name).find("accuracy") != std::string::npos) {
      charts[1].second.push_back(name);
    } else if (charts.size() < kMaxCharts && name != kSecondsPerStep) {
      charts.push_back({name, {name}});
    }
  }
  std::string html;
  for (const auto& [title, names] : charts) html += names.empty() ? "" : chart_of(run, title, names);
  return html.empty() ? remark("Nothing was logged. Give the optimizer's log() your loss and accuracy.")
                      : cat("<div class=charts>", html, "</div>");
}

std::string times(const History& run) {
  std::vector<Row> rows;
  for (const auto& [worker, effort] : run.efforts) {
    const std::array shares = {effort.share_of(&Effort::compute), effort.share_of(&Effort::transfer),
                               effort.share_of(&Effort::waiting)};
    rows.push_back({escaped(worker), bar_of({shares[0], shares[1], shares[2]}), percent(shares[0]), percent(shares[1]),
                    percent(shares[2]), fixed(effort.steps, 0),
                    plan::milliseconds(effort.seconds() / std::max(1.0, effort.steps))});
  }
  if (rows.empty()) return remark("No times are on record.");
  return table_of({"Worker", "", "<span class=legend><i class=c0></i></span>Compute",
                   "<span class=legend><i class=c1></i></span>Transfer",
                   "<span class=legend><i class=c2></i></span>Waiting", "Steps", "Each"},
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

std::string escaped(std::string_view text) {
  std::string html;
  for (const char letter : text) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    html += is_markup ? cat("&#", int{letter}, ";") : std::string(1, letter);
  }
  return html;
}

std::string page_of(const History& run, const std::string& title) {
  std::string facts = cat(run.steps, " steps in ", duration(run.seconds));
  if (!run.workers.empty())
    facts += cat(" on ", counted(std::ssize(run.workers), "worker"), ", with strategy ", run.strategy);
  return cat("<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>",
             "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">",
             "<title>", escaped(title), " - Covey</title><style>", kStyle, "</style>\n<h1>", escaped(title), "</h1>",
             remark(escaped(facts)), "<p id=verdict>", escaped(verdict_on(run)), "</p>\n",
             section("curves", "Learning", curves(run)), section("times", "Where each worker's time goes", times(run)),
             section("links", "Traffic", links(run)), section("plan", "Plan", plan_of(run)),
             section("happenings", "Joins and failures", happenings(run)), "</html>\n");
}

}  // namespace covey::record
