#pragma once

#include <map>
#include <string>
#include <vector>

#include "net/socket.h"

/// A shepherd stands between the launcher and one rank, on the rank's host. It ends the rank and all that it started
/// when the rank exits or the launcher goes away, however that happens.
///
/// The two talk in lines over the shepherd's standard streams, so ssh needs nothing more, and the job's key appears on
/// no command line. The launcher sends the Assignment and then Orders; the shepherd sends kMark, a News letter, and
/// text.
namespace covey::cluster {

constexpr int kShepherdVersion = 1;
constexpr char kMark = '\x1e';  // Sets the shepherd's lines apart from whatever a login script prints.

enum class Order : char {
  alive = 'a',
  interrupt = 'i',
  terminate = 't',
  kill = 'k',
  input = 'l'  ///< With a line for the rank's debugger.
};

enum class News : char {
  alive = 'a',
  port = 'p',
  output = 'o',
  errors = 'e',
  wrote = 'w',    ///< Names a folder that the rank wrote. The path is relative if it lies in the rank's own folder.
  exited = 'x',   ///< With the status.
  victim = 'v',   ///< The same, when the rank failed through another rank's fault.
  hopeless = 'h'  ///< The same, when it could not install or import a package, and so would fail again.
};

struct Assignment {
  std::vector<std::string> command;  ///< Empty for a server, which is the shepherd's own program.
  bool is_own_verb = false;          ///< The command lacks its first word, which is the shepherd's own program.
  std::string python;                ///< If given, the command runs in this interpreter's environment.
  std::string folder;
  std::map<std::string, std::string> variables;
  std::map<std::string, std::string> defaults;  ///< Variables that give way to the host's own.
  int local_rank = 0;
  int local_size = 1;
  bool pin = true;
  bool choose_port = false;  ///< Find a free port for the rendezvous, hold it and report it.
  bool remote = false;
  double timeout = 30;
  int store_port = 0;         ///< The port of the launcher's store, on the host from which the shepherd was started.
  std::string store_gateway;  ///< That host's gateway address, if the job has gateways.

  [[nodiscard]] std::string to_line() const;
  static Assignment from_line(const std::string& line);
};

/// A line with no mark counts as output.
std::pair<News, std::string_view> read_news(std::string_view line);

/// Serves one assignment from standard input.
int run_shepherd();

}  // namespace covey::cluster
