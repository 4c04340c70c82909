#include "cluster/shepherd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <set>

#include "base/outputs.h"
#include "base/text.h"
#include "cluster/host_share.h"
#include "cluster/keyboard.h"
#include "cluster/process.h"
#include "cluster/recipe.h"
#include "group/discovery.h"

namespace covey::cluster {
namespace {

constexpr int kCannotStart = 127;
constexpr std::string_view kGpuAdvice =
    "covey: this worker sees only its own GPUs, from cuda:0 on; a script that picks cuda:LOCAL_RANK needs --no-pin";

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

// A project is not installed, since its environment outlives any one copy of its folder.
void enter_environment(const std::filesystem::path& python, Command& command) {
  const Environment environment = environment_of(command);
  const std::filesystem::path programs = python.parent_path();
  command.variables["PATH"] = cat(programs.string(), ":", environment("PATH").value_or("/usr/bin:/bin"));
  if (is_virtual_environment(programs.parent_path())) command.variables["VIRTUAL_ENV"] = programs.parent_path();
  if (std::filesystem::exists("pyproject.toml") && std::filesystem::is_directory("src")) {
    const std::string own = environment("PYTHONPATH").value_or("");
    command.variables["PYTHONPATH"] = cat(own, own.empty() ? "" : ":", std::filesystem::absolute("src").string());
  }
  if (!command.arguments.empty() && is_python(command.arguments[0])) command.arguments[0] = python;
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
    relay_outputs();
    if (lacks_gpu_ && status_ != 0) tell(News::errors, kGpuAdvice);
    const bool victim = victim_file_ && lseek(victim_file_.get(), 0, SEEK_END) > 0;
    const bool is_hopeless = status_ == 1 && (assignment_.is_own_verb || lacks_module_);
    tell(is_hopeless ? News::hopeless
         : victim    ? News::victim
                     : News::exited,
         std::to_string(status_.value_or(kCannotStart)));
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
    folder_ = std::filesystem::current_path();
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
    for (const auto& [name, value] : assignment_.defaults) {
      if (!get_variable(name)) command.variables.emplace(name, value);
    }
    victim_file_ = share_file(command, kVictimFileVariable);
    outputs_file_ = share_file(command, kOutputsFileVariable);
    command.variables[kKeyboardVariable] = cat("/proc/", getpid(), "/fd/", keyboard_.read.get());
    if (assignment_.choose_port) choose_port(command);
    if (assignment_.store_port != 0) command.variables["COVEY_STORE"] = store().text();
    if (!assignment_.python.empty()) enter_environment(assignment_.python, command);
    if (assignment_.is_own_verb) command.arguments.insert(command.arguments.begin(), own_executable());
    if (command.arguments.empty())
      command.arguments = {own_executable(), "server", "--stay", "--port", command.variables["MASTER_PORT"]};
    take_share_of_host(assignment_.local_rank, assignment_.local_size, assignment_.pin, command.variables);
    has_own_gpus_ = command.variables.contains("CUDA_VISIBLE_DEVICES");
    // The search for the program goes by this process's own PATH.
    if (command.variables.contains("PATH")) setenv("PATH", command.variables["PATH"].c_str(), 1);
    rank_ = spawn(command);
  }

  [[nodiscard]] net::Endpoint store() const {
    if (!assignment_.store_gateway.empty()) return {assignment_.store_gateway, assignment_.store_port};
    const auto caller = assignment_.remote ? get_variable("SSH_CONNECTION") : std::nullopt;
    return {split(caller.value_or(net::kLoopback), ' ').front(), assignment_.store_port};
  }

  static net::Fd share_file(Command& command, const char* variable) {
    net::Fd file(memfd_create(variable, MFD_CLOEXEC));
    command.variables[variable] = cat("/proc/", getpid(), "/fd/", file.get());
    return file;
  }

  // Bound but not listening: the rank can still take the port, and nobody else is handed it.
  void choose_port(Command& command) {
    const net::PortRange ports = ports_from(environment_of(command));
    reserved_ = net::Socket::reserve(net::Address::any(), ports);
    if (!reserved_) fail("every port of COVEY_PORTS=", ports.first, "-", ports.last, " is taken");
    command.variables["MASTER_PORT"] = std::to_string(reserved_.local_address().port());
    tell(News::port, command.variables["MASTER_PORT"]);
  }

  void relay_outputs() {
    std::array<char, 4096> block{};
    for (ssize_t count = 0; outputs_file_ && (count = read(outputs_file_.get(), block.data(), block.size())) > 0;)
      outputs_.append(block.data(), count);
    for (std::size_t end = 0; (end = outputs_.find('\n')) != std::string::npos; outputs_.erase(0, end + 1)) {
      const auto folder = (std::filesystem::path(outputs_.substr(0, end)) / "").lexically_normal().parent_path();
      const auto inside = folder.lexically_relative(folder_);
      if (told_outputs_.insert(folder).second)
        tell(News::wrote, (inside.empty() || *inside.begin() == ".." ? folder : inside).string());
    }
  }

  void attend() {
    std::array entries = {pollfd{.fd = orders_.fd(), .events = POLLIN}, pollfd{.fd = signals_.fd(), .events = POLLIN},
                          pollfd{.fd = output_.fd(), .events = POLLIN}, pollfd{.fd = errors_.fd(), .events = POLLIN}};
    net::poll_for(entries, pending_orders_.empty() ? next_beat_.seconds_left() : 0);
    relay(output_.read(), News::output);
    relay(errors_.read(), News::errors);
    if (next_beat_.passed()) {
      tell(News::alive, "");
      relay_outputs();
      next_beat_ = Deadline(std::min(1.0, assignment_.timeout / 10));
    }
    std::ranges::move(orders_.read(), std::back_inserter(pending_orders_));
    for (const std::string& line : std::exchange(pending_orders_, {})) {
      obey(static_cast<Order>(line[0]));
      if (static_cast<Order>(line[0]) == Order::input) write_all(keyboard_.write.get(), line.substr(1));
    }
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

  void relay(const std::vector<std::string>& lines, News news) {
    for (const std::string& line : lines) {
      tell(news, line);
      if (news == News::errors && !trim(line).empty())
        lacks_module_ = line.starts_with("ModuleNotFoundError: ") || line.starts_with("ImportError: ");
      lacks_gpu_ = lacks_gpu_ || (has_own_gpus_ && line.find("invalid device ordinal") != std::string::npos);
    }
  }

  Signals signals_{SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGPIPE};
  LineReader orders_{net::Fd(STDIN_FILENO)};
  LineReader output_;
  LineReader errors_;
  std::vector<std::string> pending_orders_;
  Assignment assignment_;
  net::Socket reserved_;
  Pipe keyboard_;
  net::Fd victim_file_;
  net::Fd outputs_file_;
  std::string outputs_;  // It holds what was read from that file and not yet reported.
  std::set<std::filesystem::path> told_outputs_;
  std::filesystem::path folder_;
  bool has_own_gpus_ = false;
  bool lacks_gpu_ = false;
  bool lacks_module_ = false;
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
