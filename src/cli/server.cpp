#include "cli/verbs.h"
#include "covey/serve.h"

namespace covey::cli {

Action define_server(CLI::App& verb) {
  constexpr int kMaxPort = 65535;
  auto port = std::make_shared<int>();
  auto stay = std::make_shared<bool>();
  verb.add_option("--port", *port, "Port to listen on; by default that of this ps task in TF_CONFIG")
      ->check(CLI::Range(1, kMaxPort));
  verb.add_flag("--stay", *stay, "Serve one job after another, until SIGTERM");
  verb.footer("Workers find it through COVEY_SERVERS=HOST:PORT,... or TF_CONFIG. covey run --servers starts its own.");
  return [port, stay] {
    GroupOptions options = discover();
    if (*port != 0 || options.role != Role::server) options.port = *port;
    serve(options, *stay);
    return 0;
  };
}

}  // namespace covey::cli
