#include "base/fault_point.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "base/environment.h"
#include "base/log.h"

namespace covey {
namespace {

enum class Action : std::uint8_t { kill, freeze };

struct Fault {
  FaultPoint point;
  std::int64_t occurrence;
  Action action;
};

std::vector<Fault> faults_of_this_process() {
  const auto setting = get_variable("COVEY_FAULT");
  if (!setting) return {};
  const bool joins = get_variable("COVEY_JOINS").value_or("0") != "0";
  const std::string own_rank = joins ? "new" : get_variable("RANK").value_or("0");
  std::vector<Fault> faults;
  for (const std::string& text : split(*setting, ',')) {
    const std::vector<std::string> fields = split(text, ':');
    const std::int64_t occurrence = fields.size() == 4 ? parse_number<std::int64_t>(fields[2]).value_or(0) : 0;
    if (occurrence < 1 || (fields[1] != "new" && !parse_number<unsigned>(fields[1])))
      fail("COVEY_FAULT has '", text, "'; write POINT:RANK:OCCURRENCE:ACTION, such as save-written:0:1:kill");
    const Fault fault{parse_choice<FaultPoint>("point in COVEY_FAULT", fields[0], kFaultPointNames), occurrence,
                      parse_choice<Action>("action in COVEY_FAULT", fields[3], std::array{"kill", "freeze"})};
    if (fields[1] == own_rank) faults.push_back(fault);
  }
  return faults;
}

}  // namespace

void fault_point(FaultPoint point) {
  // It is never destroyed, since steps and uploads go on while the process exits.
  static const auto& faults = *new std::vector(faults_of_this_process());
  if (faults.empty()) return;
  static std::array<std::atomic<std::int64_t>, kFaultPointNames.size()> visits;
  const auto index = static_cast<std::size_t>(point);
  const std::int64_t visit = ++visits.at(index);
  for (const Fault& fault : faults) {
    if (fault.point != point || fault.occurrence != visit) continue;
    const bool kills = fault.action == Action::kill;
    log("COVEY_FAULT ", kills ? "kills" : "freezes", " process ", getpid(), " at ", kFaultPointNames.at(index));
    static_cast<void>(std::raise(kills ? SIGKILL : SIGSTOP));
  }
}

}  // namespace covey
