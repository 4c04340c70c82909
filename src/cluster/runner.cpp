#include "cluster/runner.h"

#include "base/parallel.h"
#include "base/termination.h"
#include "base/text.h"
#include "cluster/process.h"
#include "cluster/recipe.h"
#include "group/discovery.h"
#include "net/control.h"

namespace covey::cluster {
namespace {

constexpr int kCannotStart = 127;

}  // namespace

Runner::Runner(store::Store& store, const Job& job, const Task& task, std::shared_ptr<JobFolder> folder,
               const net::Waker& waker)
    : folder_(std::move(folder)), output_(job.id, task), agent_(waker), ports_(ports_from(get_variable)) {
  const bool runs_command = task.role != Role::server || job.request.own_servers;
  thread_ = start_background_thread([this, &store, job, runs_command] { run(store, job, runs_command); });
}

Runner::~Runner() {
  halt(0);
  thread_.join();
}

void Runner::start(std::vector<std::string> command, std::map<std::string, std::string> variables) {
  const std::scoped_lock lock(mutex_);
  if (assignment_) return;
  variables["COVEY_RECORD"] = folder_->record();
  assignment_ = {
      .command = std::move(command), .folder = folder_->path(), .variables = std::move(variables), .pin = false};
  waker_.wake();
}

void Runner::halt(double grace) {
  const std::scoped_lock lock(mutex_);
  kill_at_ = kill_at_ ? kill_at_->within(grace) : Deadline(grace);
  waker_.wake();
}

Runner::Report Runner::report() {
  const std::scoped_lock lock(mutex_);
  return report_;
}

std::optional<Deadline> Runner::kill_at() {
  const std::scoped_lock lock(mutex_);
  return kill_at_;
}

void Runner::announce(const std::function<void(Report&)>& change) {
  const std::scoped_lock lock(mutex_);
  change(report_);
  agent_.wake();
}

void Runner::run(store::Store& store, const Job& job, bool runs_command) {
  // This status applies if the task is halted before it starts.
  announce([](Report& report) { report.status = kTerminatedStatus; });
  try {
    unpack(store, job);
    if (!runs_command || prepare(job.request)) await_start();
  } catch (const std::exception& error) {
    output_.add(STDERR_FILENO, cat("covey: ", error.what(), "\n"));
    announce([](Report& report) { report.status = kCannotStart; });
  }
  announce([](Report& report) { report.phase = Task::Phase::ended; });
}

bool Runner::prepare(const Request& request) {
  if (request.recipe.empty() || kill_at()) return true;
  if (herd(preparation_for({.folder = folder_->path(), .variables = request.variables}, request.recipe)) != 0)
    return false;
  announce([](Report& report) { report.status = kTerminatedStatus; });
  return true;
}

void Runner::await_start() {
  // Bound but not listening: the task can still take the port, and nobody else is handed it. Only other frameworks
  // need it to be an open one.
  net::Socket reserved = net::Socket::reserve(net::Address::any(), ports_);
  if (!reserved) reserved = net::Socket::reserve(net::Address::any(), {});
  announce([&](Report& report) {
    report.phase = Task::Phase::ready;
    report.port = reserved.local_address().port();
  });
  for (std::optional<Assignment> assignment; !assignment && !kill_at();) {
    std::array entry = {waker_.entry()};
    net::poll_for(entry, 1);
    waker_.reset();
    if (const std::scoped_lock lock(mutex_); !kill_at_) assignment = assignment_;
    if (!assignment) continue;
    assignment->python = python_;
    herd(*assignment);
  }
}

void Runner::unpack(store::Store& store, const Job& job) {
  std::vector bundles = {job.request.bundle};
  if (job.inherited.blobs > 0) bundles.push_back(job.inherited);
  while (!kill_at()) {
    try {
      return folder_->unpack(store, bundles);
    } catch (const store::Unavailable&) {
      std::this_thread::sleep_for(Seconds(0.5));
    }
  }
}

// Returns the status.
int Runner::herd(const Assignment& assignment) {
  Pipe orders;
  Pipe news;
  const pid_t pid = spawn({.arguments = {own_executable(), "shepherd"},
                           .input = orders.read.get(),
                           .output = news.write.get(),
                           .detached = true});
  orders.read.close();
  news.write.close();
  write_all(orders.write.get(), assignment.to_line());
  if (!assignment.is_own_verb) announce([](Report& report) { report.phase = Task::Phase::running; });
  std::optional<int> status;
  News ending = News::exited;
  bool is_told = false;
  for (LineReader reader(std::move(news.read)); reader.fd() >= 0;) {
    std::array entries = {pollfd{.fd = reader.fd(), .events = POLLIN}, waker_.entry()};
    net::poll_for(entries, is_told ? 0.05 : 1);
    waker_.reset();
    if (const auto deadline = kill_at()) {
      if (!std::exchange(is_told, true) && !deadline->passed())
        write_all(orders.write.get(), cat(static_cast<char>(Order::terminate), "\n"));
      if (deadline->passed()) orders.write.close();  // The shepherd then kills.
    }
    for (const std::string& line : reader.read()) {
      const auto [kind, text] = read_news(line);
      if (const auto python = assignment.is_own_verb ? python_in(text) : std::nullopt) {
        python_ = *python;
      } else if (kind == News::output || kind == News::errors) {
        output_.add(kind == News::output && !assignment.is_own_verb ? STDOUT_FILENO : STDERR_FILENO, text);
      } else if (kind == News::wrote) {
        folder_->journal.notice(folder_->path() / text.substr(0, text.find('\n')));
      } else if (kind == News::exited || kind == News::victim || kind == News::hopeless) {
        status = parse_number<int>(text);
        ending = kind;
      }
    }
  }
  const int of_shepherd = wait_for_exit(pid);
  announce([&](Report& report) {
    report.status = status.value_or(of_shepherd == 0 ? kCannotStart : of_shepherd);
    report.victim = ending == News::victim;
    report.hopeless = ending == News::hopeless;
  });
  return report().status;
}

}  // namespace covey::cluster
