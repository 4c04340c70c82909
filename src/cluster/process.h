#pragma once

#include <sys/types.h>

#include <filesystem>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "net/fd.h"

namespace covey::cluster {

struct Pipe {
  Pipe();
  net::Fd read;
  net::Fd write;
};

struct Command {
  std::vector<std::string> arguments;
  std::map<std::string, std::string> variables;  ///< Added to this process's own.
  int input = -1;                                ///< Descriptors for the three streams; -1 keeps this process's.
  int output = -1;
  int errors = -1;
  bool detached = false;  ///< In a process group of its own, which the terminal's Ctrl-C does not reach.
};

/// Throws if the program cannot be started.
pid_t spawn(const Command& command);
/// Replaces this process with the command, like exec().
[[noreturn]] void become(const std::vector<std::string>& arguments);

/// Converts a wait status as a shell does: to the exit code, or to 128 plus the signal.
int shell_status(int wait_status);
int wait_for_exit(pid_t pid);

/// The lines that a program prints.
std::vector<std::string> output_of(const std::vector<std::string>& arguments);

/// All living descendants of this process.
std::vector<pid_t> descendants();

std::filesystem::path own_executable();
std::vector<int> allowed_cores();
void pin_to(const std::vector<int>& cores);

/// Whether this process was started with SIGHUP ignored, as by `nohup`.
bool ignores_hangups();

/// Blocks some signals and delivers them through a descriptor. An ignored SIGHUP stays ignored.
class Signals {
 public:
  Signals(std::initializer_list<int> numbers);
  [[nodiscard]] std::optional<int> next() const;
  [[nodiscard]] int fd() const { return fd_.get(); }

 private:
  net::Fd fd_;
};

/// Cuts what comes from a pipe into lines.
class LineReader {
 public:
  LineReader() = default;
  explicit LineReader(net::Fd fd);

  /// Returns the lines that have arrived. Each keeps its "\n" or "\r", which only an overlong or final line lacks.
  std::vector<std::string> read();
  /// Waits for the end of the pipe.
  std::vector<std::string> read_to_end();
  /// Negative once the pipe has ended.
  [[nodiscard]] int fd() const { return fd_.get(); }

 private:
  net::Fd fd_;
  std::string pending_;
};

/// Returns false if the reader has closed its end.
bool write_all(int fd, std::string_view bytes);

}  // namespace covey::cluster
