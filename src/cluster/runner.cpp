#include "cluster/runner.h"

#include "base/parallel.h"
#include "base/termination.h"
#include "base/text.h"
#include "cluster/process.h"
#include "group/discovery.h"
#include "net/control.h"

namespace covey::cluster {
namespace {

constexpr int kCannotStart = 127;

}  // namespace

Runner::Runner(store::Store& store, const Job& job, const Task& task, std::shared_ptr<JobFolder> folder,
               const net::Waker& waker)
    : folder_(std::move(folder)), output_(job.id, task), agent_(waker), ports_(ports_from(get_variable)) {
  thread_ = start_background_thread([this, &store, bundle = job.request.bundle] { run(store, bundle); });
}

Runner::~Runner() {
  halt(0);
  thread_.join();
}

void Runner::start(std::vector<std::string> command, std::map<std::string, std::string> variables) {
  const std::scoped_lock lock(mutex_);
  if (assignment_) return;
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

void Runner::run(store::Store& store, const store::Bundle& bundle) {
  // This status applies if the task is halted before it starts.
  announce([](Report& report) { report.status = kTerminatedStatus; });
  try {
    unpack(store, bundle);
    // Bound but not listening: the task can still take the port, and nobody else is handed it.
    const net::Socket reserved = net::Socket::reserve(net::Address::any(), ports_);
    if (!reserved) fail("every port of COVEY_PORTS=", ports_.first, "-", ports_.last, " is taken");
    announce([&](Report& report) {
      report.phase = Task::Phase::ready;
      report.port = reserved.local_address().port();
    });
    for (std::optional<Assignment> assignment; !assignment && !kill_at();) {
      std::array entry = {waker_.entry()};
      net::poll_for(entry, 1);
      waker_.reset();
      if (const std::scoped_lock lock(mutex_); !kill_at_) assignment = assignment_;
      if (assignment) herd(*assignment);
    }
  } catch (const std::exception& error) {
    output_.add(STDERR_FILENO, cat("covey: ", error.what(), "\n"));
    announce([](Report& report) { report.status = kCannotStart; });
  }
  announce([](Report& report) { report.phase = Task::Phase::ended; });
}

void Runner::unpack(store::Store& store, const store::Bundle& bundle) {
  while (!kill_at()) {
    try {
      return folder_->unpack(store, bundle);
    } catch (const store::Unavailable&) {
      std::this_thread::sleep_for(Seconds(0.5));
    }
  }
}

void Runner::herd(const Assignment& assignment) {
  Pipe orders;
  Pipe news;
  const pid_t pid = spawn({.arguments = {own_executable(), "shepherd"},
                           .input = orders.read.get(),
                           .output = news.write.get(),
                           .detached = true});
  orders.read.close();
  news.write.close();
  write_all(orders.write.get(), assignment.to_line());
  announce([](Report& report) { report.phase = Task::Phase::running; });
  std::optional<int> status;
  bool victim = false;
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
      if (kind == News::output || kind == News::errors)
        output_.add(kind == News::output ? STDOUT_FILENO : STDERR_FILENO, text);
      if (kind == News::exited || kind == News::victim) status = parse_number<int>(text);
      victim = victim || kind == News::victim;
    }
  }
  const int of_shepherd = wait_for_exit(pid);
  announce([&](Report& report) {
    report.status = status.value_or(of_shepherd == 0 ? kCannotStart : of_shepherd);
    report.victim = victim;
  });
}

}  // namespace covey::cluster
