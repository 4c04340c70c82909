#include "cluster/dashboard.h"

#include "base/text.h"
#include "cluster/journal_copy.h"
#include "cluster/placement.h"
#include "record/standing.h"
#include "store/url.h"

namespace covey::cluster {
namespace {

using record::escaped;
using record::remark;
using record::Row;
using record::section;
using record::table_of;

// Only the parts that have changed are replaced, so that selected text and opened details stay.
constexpr std::string_view kScript = R"(
const main = document.querySelector('main'), state = document.getElementById('state');
let shown = [];
async function refresh() {
  try {
    const answer = await fetch('body' + location.search);
    if (!answer.ok) throw new Error(await answer.text());
    const fresh = document.createElement('main');
    fresh.innerHTML = await answer.text();
    const parts = [...fresh.children], texts = parts.map(part => part.outerHTML);
    if (parts.length != shown.length) main.replaceChildren(...parts);
    else parts.forEach((part, index) => texts[index] == shown[index] || main.children[index].replaceWith(part));
    shown = texts;
    state.textContent = 'as of ' + new Date().toLocaleTimeString();
  } catch (error) {
    state.textContent = 'out of date: ' + error.message;
  }
  setTimeout(refresh, 2000);
}
refresh();
)";

constexpr std::string_view kStyle = R"(
a { color: #2a78c5 } #machines .bar { width: 120px; background: var(--panel) } #jobs td:last-child { white-space: normal }
#job h2 { font-size: 22px; border-top: 2px solid var(--line); padding-top: 18px }
pre { background: var(--panel); padding: 10px 14px; margin: 0; font-size: 13px; white-space: pre-wrap }
)";

std::string list_machines(const Floor& floor) {
  std::vector<Row> rows;
  for (const Node& node : floor.nodes()) {
    const Resources left = floor.free_on(node);
    const double busy = std::min(1.0, node.used.cores / std::max(1, node.offered.cores));
    rows.push_back({escaped(node.name), escaped(floor.address_of(node)), record::bar_of({busy}),
                    fixed(node.used.cores, 1), cat(node.offered.cores - left.cores, " of ", node.offered.cores),
                    cat(node.used.memory_mib, " MiB"), cat(node.offered.gpus - left.gpus, " of ", node.offered.gpus)});
  }
  std::string html =
      rows.empty()
          ? remark("No agent is running.")
          : table_of({"Name", "Address", "", "Busy cores", "Cores taken", "Memory in use", "GPUs taken"}, rows);
  for (const Node& node : floor.nodes()) {
    for (const std::string& problem : node.closed_peers)
      html += remark(escaped(cat("From ", node.name, ": ", problem)));
  }
  return html;
}

}  // namespace

Row Dashboard::row_of(const Job& job) const {
  const std::optional<record::History> run = history_of(client_.store(), job);
  const auto standing = run ? record::Standing::of(*run) : record::Standing();
  const bool runs = job.state == Job::State::running;
  const std::string laggard = run && runs ? record::pace_of(run->latest_efforts).laggard : "";
  return {cat("<a href=\"?token=", token_, "&amp;job=", escaped(job.id), "\">", escaped(job.id), "</a>"),
          escaped(job.request.name),
          job.condition(),
          run ? cat(standing.step) : "-",
          standing.loss_text(),
          runs ? standing.speed_text() : "-",
          runs ? standing.time_left_text() : "-",
          escaped(laggard.empty() ? job.reason : "the others wait for " + laggard)};
}

std::string Dashboard::list_jobs(std::span<const Job> jobs) {
  const std::scoped_lock lock(mutex_);
  std::vector<Row> rows;
  std::map<std::string, Row> ended;
  for (const Job& job : jobs) {
    rows.push_back(ended_rows_.contains(job.id) ? ended_rows_.at(job.id) : row_of(job));
    if (job.state == Job::State::ended) ended[job.id] = rows.back();
  }
  ended_rows_ = std::move(ended);
  if (rows.empty()) return remark("None has been submitted.");
  return table_of({"Id", "Name", "State", "Step", "Loss", "Speed", "Left", ""}, rows);
}

std::string Dashboard::show_output(const Job& job) {
  constexpr std::size_t kMaxLines = 100;
  constexpr std::size_t kMaxLineBytes = 2000;
  const std::scoped_lock lock(mutex_);
  if (std::exchange(followed_, job.id) != job.id) reader_ = {}, last_lines_.clear();
  for (Line& line : reader_.read(client_.store(), job)) {
    std::erase_if(last_lines_, [&](const Line& old) { return old.label == line.label && old.text.ends_with('\r'); });
    last_lines_.push_back(std::move(line));
    if (last_lines_.size() > kMaxLines) last_lines_.pop_front();
  }
  std::string text;
  for (const Line& line : last_lines_) {
    const std::string_view words = std::string_view(line.text).substr(0, line.text.find_last_not_of("\r\n") + 1);
    text += cat(line.label.empty() ? "covey: " : cat("[", line.label, "] "), words.substr(0, kMaxLineBytes), "\n");
  }
  return text.empty() ? remark("It has printed nothing.") : cat("<pre>", escaped(text), "</pre>");
}

std::string Dashboard::body(const std::string& job) {
  constexpr std::size_t kMaxEnded = 10;
  constexpr std::size_t kMaxJobs = 50;
  std::vector<Job> jobs = client_.jobs(store::Table::live);
  const Floor floor(client_.nodes(), jobs);
  std::ranges::reverse(jobs);
  std::ranges::stable_partition(jobs, [](const Job& one) { return one.state != Job::State::waiting; });
  const std::vector<Job> ended = client_.jobs(store::Table::history);
  for (auto one = ended.rbegin(); one != ended.rend() && std::cmp_less(one - ended.rbegin(), kMaxEnded); ++one) {
    if (std::ranges::count(jobs, one->id, &Job::id) == 0) jobs.push_back(*one);
  }
  const std::span listed = std::span(jobs).first(std::min(jobs.size(), kMaxJobs));
  std::string html = section("machines", "Machines", list_machines(floor)) +
                     section("jobs", "Jobs",
                             list_jobs(listed) + (listed.size() < jobs.size() ? remark("`covey ps` lists more.") : ""));
  const std::optional<Job> chosen = !job.empty()   ? client_.job(job)
                                    : jobs.empty() ? std::nullopt
                                                   : std::optional(jobs[0]);
  if (!chosen) return html;
  html += section("job", escaped(chosen->request.name),
                  remark(escaped(cat(chosen->id, ": ", join(chosen->request.command, " ")))));
  if (const auto run = history_of(client_.store(), *chosen)) html += record::sections_of(*run);
  return html + section("output", "Latest output", show_output(*chosen));
}

std::string Dashboard::page(const std::string& job, const std::string& nonce) {
  const std::string title = escaped(store::Url::parse(client_.url()).text());
  return cat(record::head_of(title), "<style>", kStyle, "</style><h1>", title, "</h1><p class=soft id=state></p><main>",
             body(job), "</main><script nonce=", nonce, ">", kScript, "</script></html>\n");
}

}  // namespace covey::cluster
