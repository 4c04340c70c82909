#include "cluster/dashboard.h"

#include <httplib.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "base/digest.h"
#include "base/text.h"
#include "cli/cluster_verbs.h"

namespace covey::cli {
namespace {

constexpr int kForbidden = 403;
constexpr int kUnavailable = 503;

using Draw = std::function<std::string(const std::string& job, const std::string& nonce)>;

// Any local user, and any page in the user's browser, can reach loopback. So each request must bring the token.
httplib::Server::Handler guarded(const std::string& token, const Draw& draw) {
  return [token, draw](const httplib::Request& request, httplib::Response& response) {
    const std::string nonce = to_hex(random_bytes(16));
    response.set_header(
        "Content-Security-Policy",
        cat("default-src 'none'; style-src 'unsafe-inline'; connect-src 'self'; script-src 'nonce-", nonce, "'"));
    response.set_header("Referrer-Policy", "no-referrer");
    response.set_header("Cache-Control", "no-store");
    response.set_header("X-Content-Type-Options", "nosniff");
    if (!equal_secrets(request.get_param_value("token"), token)) {
      response.status = kForbidden;
      return response.set_content("open the whole address that `covey dashboard` printed\n", "text/plain");
    }
    try {
      response.set_content(draw(request.get_param_value("job"), nonce), "text/html; charset=utf-8");
    } catch (const Error& error) {
      response.status = kUnavailable;
      response.set_content(error.what(), "text/plain; charset=utf-8");
    }
  };
}

int serve(const cluster::ClusterClient& client, int port) {
  const std::string token = to_hex(random_bytes(16));
  cluster::Dashboard dashboard(client, token);
  httplib::Server server;
  server.set_payload_max_length(0);
  // By default the library would share a port that another program has.
  server.set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server.Get("/", guarded(token, [&](const auto& job, const auto& nonce) { return dashboard.page(job, nonce); }));
  server.Get("/body", guarded(token, [&](const auto& job, const auto&) { return dashboard.body(job); }));
  const int bound = port == 0                                   ? server.bind_to_any_port(net::kLoopback)
                    : server.bind_to_port(net::kLoopback, port) ? port
                                                                : -1;
  if (bound < 0) fail("cannot listen on port ", port, "; choose another --port");
  std::cout << "http://" << net::kLoopback << ":" << bound << "/?token=" << token << "\n" << std::flush;
  return server.listen_after_bind() ? 0 : 1;
}

}  // namespace

Action define_dashboard(CLI::App& verb) {
  constexpr int kMaxPort = 65535;
  auto port = std::make_shared<int>();
  verb.add_option("--port", *port, "Port on loopback; by default any free one")->check(CLI::Range(1, kMaxPort));
  verb.footer("It prints the page's address, and serves it until Ctrl-C.");
  return with_cluster(verb, [port](const cluster::ClusterClient& client) { return serve(client, *port); });
}

}  // namespace covey::cli
