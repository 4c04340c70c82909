#include "cluster/process.h"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <fstream>

#include "base/text.h"

namespace covey::cluster {
namespace {

constexpr std::size_t kMaxLineBytes = 1U << 20U;

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> environment_with(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!variables.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : variables) entries.push_back(cat(name, "=", value));
  return entries;
}

}  // namespace

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("cannot make a pipe");
  read = net::Fd(ends[0]);
  write = net::Fd(ends[1]);
}

pid_t spawn(const Command& command) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int stream = 0;
  for (const int fd : {command.input, command.output, command.errors}) {
    if (fd >= 0) posix_spawn_file_actions_adddup2(&actions, fd, stream);
    ++stream;
  }
  sigset_t none;
  sigemptyset(&none);
  sigset_t defaults = none;
  for (const int number : {SIGINT, SIGTERM, SIGPIPE}) sigaddset(&defaults, number);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setsigdefault(&attributes, &defaults);
  posix_spawnattr_setflags(&attributes, static_cast<short>(POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
                                                           (command.detached ? POSIX_SPAWN_SETSID : 0)));
  pid_t pid = 0;
  const auto environment = environment_with(command.variables);
  const int error = posix_spawnp(&pid, command.arguments.at(0).c_str(), &actions, &attributes,
                                 pointers_to(command.arguments).data(), pointers_to(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  errno = error;
  if (error != 0) fail_errno("cannot start " + command.arguments[0]);
  return pid;
}

void become(const std::vector<std::string>& arguments) {
  execvp(arguments.at(0).c_str(), pointers_to(arguments).data());
  fail_errno("cannot start " + arguments[0]);
}

int shell_status(int wait_status) {
  constexpr int kSignalled = 128;
  return WIFSIGNALED(wait_status) ? kSignalled + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

int wait_for_exit(pid_t pid) {
  int status = 0;
  while (waitpid(pid, &status, 0) < 0) {
    if (errno != EINTR) fail_errno("cannot wait for a child");
  }
  return shell_status(status);
}

std::vector<std::string> output_of(const std::vector<std::string>& arguments) {
  Pipe output;
  const pid_t pid = spawn({.arguments = arguments, .output = output.write.get()});
  output.write.close();
  std::vector<std::string> lines = LineReader(std::move(output.read)).read_to_end();
  wait_for_exit(pid);
  return lines;
}

std::vector<pid_t> descendants() {
  std::multimap<pid_t, pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const auto pid = parse_number<pid_t>(entry.path().filename().string());
    if (!pid) continue;
    std::string stat;
    std::ifstream file(entry.path() / "stat");
    std::getline(file, stat, '\0');
    std::istringstream after_name(stat.substr(stat.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (after_name >> state >> parent) children.emplace(parent, *pid);
  }
  std::vector<pid_t> found = {getpid()};
  for (std::size_t next = 0; next < found.size(); ++next) {
    const auto [first, last] = children.equal_range(found[next]);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
  }
  found.erase(found.begin());
  return found;
}

std::filesystem::path own_executable() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::vector<int> allowed_cores() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) != 0) fail_errno("cannot read this process's cores");
  // Hardware threads of one core go next to each other, so that a worker gets whole cores.
  std::multimap<int, int> by_core;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &set)) continue;
    int first_sibling = cpu;
    std::ifstream(cat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")) >> first_sibling;
    by_core.emplace(first_sibling, cpu);
  }
  std::vector<int> cores;
  cores.reserve(by_core.size());
  for (const auto& entry : by_core) cores.push_back(entry.second);
  return cores;
}

void pin_to(const std::vector<int>& cores) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) CPU_SET(core, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) fail_errno("cannot set this process's cores");
}

bool ignores_hangups() {
  struct sigaction action{};
  return sigaction(SIGHUP, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

Signals::Signals(std::initializer_list<int> numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) sigaddset(&set, number);
  if (ignores_hangups()) sigdelset(&set, SIGHUP);  // A blocked signal is delivered even if it is ignored.
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  fd_ = net::Fd(signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!fd_) fail_errno("cannot watch for signals");
}

std::optional<int> Signals::next() const {
  signalfd_siginfo info{};
  if (read(fd(), &info, sizeof info) != sizeof info) return std::nullopt;
  return static_cast<int>(info.ssi_signo);
}

LineReader::LineReader(net::Fd fd) : fd_(std::move(fd)) { fcntl(fd_.get(), F_SETFL, O_NONBLOCK); }

std::vector<std::string> LineReader::read() {
  if (!fd_) return {};
  std::array<char, 65536> block;
  const ssize_t count = ::read(fd_.get(), block.data(), block.size());
  if (count > 0) pending_.append(block.data(), count);
  if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) fd_.close();
  std::vector<std::string> lines;
  std::size_t begin = 0;
  for (auto end = pending_.find_first_of("\r\n"); end != std::string::npos;
       end = pending_.find_first_of("\r\n", begin)) {
    if (pending_.compare(end, 2, "\r\n") == 0) pending_.erase(end, 1);
    lines.push_back(pending_.substr(begin, end + 1 - begin));
    begin = end + 1;
  }
  pending_.erase(0, begin);
  if (!pending_.empty() && (!fd_ || pending_.size() > kMaxLineBytes)) lines.push_back(std::exchange(pending_, {}));
  return lines;
}

std::vector<std::string> LineReader::read_to_end() {
  fcntl(fd_.get(), F_SETFL, 0);
  std::vector<std::string> lines;
  while (fd_) std::ranges::move(read(), std::back_inserter(lines));
  return lines;
}

bool write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return true;
}

}  // namespace covey::cluster
