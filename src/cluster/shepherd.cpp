#include "cluster/shepherd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "base/text.h"
#include "cluster/process.h"
#include "cluster/site.h"
#include "group/discovery.h"

namespace covey::cluster {
namespace {

constexpr int kCannotStart = 127;

void tell(News news, std::string_view text) {
  const bool ended = text.ends_with('\n') || text.ends_with('\r');
  write_all(STDOUT_FILENO, cat(kMark, static_cast<char>(news), text, ended ? "" : "\n"));
}

void signal_descendants(int number) {
  for (const pid_t pid : descendants()) kill(pid, number);
}

Environment environment_of(const Command& command) {
  return [&command](const std::string& name) {
    return command.variables.contains(name) ? command.variables.at(name) : get_variable(name);
  };
}

class Shepherd {
 public:
  int run() {
    prctl(PR_SET_CHILD_SUBREAPER, 1);  // A daemon that the rank starts then stays among our descendants.
    try {
      if (!receive_assignment()) return 1;
      start();
      while (!status_) attend();
    } catch (const std::exception& error) {
      tell(News::errors, cat("covey: ", error.what()));
    }
    end_descendants();
    relay(output_.read_to_end(), News::output);
    relay(errors_.read_to_end(), News::errors);
    const bool victim = victim_file_ && lseek(victim_file_.get(), 0, SEEK_END) > 0;
    tell(victim ? News::victim : News::exited, std::to_string(status_.value_or(kCannotStart)));
    return 0;
  }

 private:
  bool receive_assignment() {
    while (orders_.fd() >= 0) {
      std::array entries = {pollfd{.fd = orders_.fd(), .events = POLLIN}};
      net::poll_for(entries, 1);
      pending_orders_ = orders_.read();
      if (pending_orders_.empty()) continue;
      assignment_ = Assignment::from_line(pending_orders_.front());
      pending_orders_.erase(pending_orders_.begin());
      return true;
    }
    return false;
  }

  void start() {
    if (chdir(assignment_.folder.c_str()) != 0) {
      fail_errno(cat("cannot enter ", assignment_.folder, assignment_.remote ? " (--sync copies a folder here)" : ""));
    }
    Pipe output;
    Pipe errors;
    output_ = LineReader(std::move(output.read));
    errors_ = LineReader(std::move(errors.read));
    const net::Fd nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
    Command command{.arguments = assignment_.command,
                    .variables = assignment_.variables,
                    .input = nothing.get(),
                    .output = output.write.get(),
                    .errors = errors.write.get()};
    victim_file_ = net::Fd(memfd_create("covey-victim", MFD_CLOEXEC));
    command.variables[kVictimFileVariable] = cat("/proc/", getpid(), "/fd/", victim_file_.get());
    if (assignment_.choose_port) choose_port(command);
    if (assignment_.store_port != 0) {
      const auto caller = assignment_.remote ? get_variable("SSH_CONNECTION") : std::nullopt;
      const net::Endpoint store{split(caller.value_or(net::kLoopback), ' ').front(), assignment_.store_port};
      command.variables["COVEY_STORE"] = store.text();
    }
    if (command.arguments.empty())
      command.arguments = {own_executable(), "server", "--stay", "--port", command.variables["MASTER_PORT"]};
    divide_cores(command);
    if (assignment_.pin && assignment_.local_size > 1) choose_gpu(command);
    // The search for the program goes by this process's own PATH.
    if (command.variables.contains("PATH")) setenv("PATH", command.variables["PATH"].c_str(), 1);
    rank_ = spawn(command);
  }

  // Bound but not listening: the rank can still take the port, and nobody else is handed it.
  void choose_port(Command& command) {
    const net::PortRange ports = ports_from(environment_of(command));
    reserved_ = net::Socket::reserve(net::Address::any(), ports);
    if (!reserved_) fail("every port of COVEY_PORTS=", ports.first, "-", ports.last, " is taken");
    command.variables["MASTER_PORT"] = std::to_string(reserved_.local_address().port());
    tell(News::port, command.variables["MASTER_PORT"]);
  }

  void divide_cores(Command& command) const {
    const std::vector<int> cores = allowed_cores();
    const auto border = [&](int rank) { return cores.begin() + std::ssize(cores) * rank / assignment_.local_size; };
    const std::vector own(border(assignment_.local_rank), border(assignment_.local_rank + 1));
    // With more ranks than cores, the scheduler balances better than a fixed division.
    if (assignment_.pin && assignment_.local_size <= std::ssize(cores)) pin_to(own);
    if (!get_variable("OMP_NUM_THREADS")) {
      command.variables.emplace("OMP_NUM_THREADS", std::to_string(std::max<std::size_t>(1, own.size())));
    }
  }

  void choose_gpu(Command& command) const {
    const std::vector<std::string> gpus = visible_gpus(environment_of(command));
    if (!gpus.empty()) command.variables["CUDA_VISIBLE_DEVICES"] = gpus[assignment_.local_rank % gpus.size()];
  }

  void attend() {
    std::array entries = {pollfd{.fd = orders_.fd(), .events = POLLIN}, pollfd{.fd = signals_.fd(), .events = POLLIN},
                          pollfd{.fd = output_.fd(), .events = POLLIN}, pollfd{.fd = errors_.fd(), .events = POLLIN}};
    net::poll_for(entries, pending_orders_.empty() ? next_beat_.seconds_left() : 0);
    relay(output_.read(), News::output);
    relay(errors_.read(), News::errors);
    if (next_beat_.passed()) {
      tell(News::alive, "");
      next_beat_ = Deadline(std::min(1.0, assignment_.timeout / 10));
    }
    for (const std::string& line : std::exchange(pending_orders_, {})) obey(static_cast<Order>(line[0]));
    for (const std::string& line : orders_.read()) obey(static_cast<Order>(line[0]));
    // Over a network, a launcher can vanish without closing anything.
    const bool abandoned = assignment_.remote && seconds_since(last_order_) > 2 * assignment_.timeout;
    if (orders_.fd() < 0 || abandoned) obey(Order::kill);
    while (const auto number = signals_.next()) {
      if (*number == SIGTERM) obey(Order::terminate);
      if (*number == SIGINT || *number == SIGHUP) obey(Order::kill);
    }
    reap();
  }

  void obey(Order order) {
    last_order_ = Clock::now();
    if (order == Order::interrupt) signal_descendants(SIGINT);
    if (order == Order::kill) signal_descendants(SIGKILL);
    if (order == Order::terminate) {
      signal_descendants(SIGTERM);
      terminating_ = true;
    }
  }

  void reap() {
    int status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
      if (pid == rank_) rank_status_ = shell_status(status);
    }
    // On SIGTERM a shell dies at once, while the program behind it may still be saving its state.
    if (!terminating_ || pid < 0) status_ = rank_status_;
  }

  static void end_descendants() {
    do {
      signal_descendants(SIGKILL);
    } while (waitpid(-1, nullptr, 0) > 0);
  }

  static void relay(const std::vector<std::string>& lines, News news) {
    for (const std::string& line : lines) tell(news, line);
  }

  Signals signals_{SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGPIPE};
  LineReader orders_{net::Fd(STDIN_FILENO)};
  LineReader output_;
  LineReader errors_;
  std::vector<std::string> pending_orders_;
  Assignment assignment_;
  net::Socket reserved_;
  net::Fd victim_file_;
  pid_t rank_ = 0;
  std::optional<int> rank_status_;
  std::optional<int> status_;
  bool terminating_ = false;
  Clock::time_point last_order_ = Clock::now();
  Deadline next_beat_{0};
};

}  // namespace

int run_shepherd() { return Shepherd().run(); }

}  // namespace covey::cluster
