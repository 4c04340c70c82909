#include "cluster/invitation.h"

#include "base/files.h"
#include "base/text.h"
#include "cluster/client.h"
#include "cluster/hosts.h"

namespace covey::cluster {

std::string invitation_to(const std::vector<std::string>& endpoints, const net::Secret& secret) {
  return cat(kJoinVariable, "=", shell_quote(cat(secret.key, "@", join(endpoints, ","))), " covey agent",
             secret.tls ? " --tls" : "");
}

void accept_invitation(const std::string& value, bool tls) {
  const auto at = value.rfind('@');
  if (at == std::string::npos || at == 0)
    fail(kJoinVariable, " must be KEY@HOST:PORT; copy the whole line that the first `covey agent` prints");
  const net::Secret secret{std::string(trim(value.substr(0, at))), tls};
  if (const std::string own = find_cluster_key(); !own.empty() && own != secret.key) {
    fail("this host has the key of another cluster; unset COVEY_KEY and COVEY_KEY_FILE, and move ",
         (home() / "key").string(), " away, or choose another COVEY_HOME");
  }
  std::vector<std::string> problems;
  for (const std::string& endpoint : split(value.substr(at + 1), ',')) {
    const std::string url = "covey://" + endpoint;
    try {
      ClusterClient(url, secret).check_key(false);
    } catch (const Error& error) {
      problems.emplace_back(error.what());
      continue;
    }
    save_cluster_key(secret.key);
    return replace_file(home() / kJoinedClusterFile, url + "\n");
  }
  fail("cannot join the cluster: ", join(problems, "; "));
}

}  // namespace covey::cluster
