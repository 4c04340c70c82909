#include "cli/cluster_verbs.h"

#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace covey::cli {

void add_cluster_option(CLI::App& verb, std::string& url) {
  verb.add_option(
          "--cluster", url,
          "covey://HOST or ignite://A,B,C; by default COVEY_CLUSTER, or else the one that this host joined or serves")
      ->type_name("URL");
  verb.add_flag_callback(
      "--tls", [] { setenv("COVEY_TLS", "1", 1); }, "Encrypt Covey's own connections; sets COVEY_TLS");
}

Action with_cluster(CLI::App& verb, std::function<int(const cluster::ClusterClient&)> action) {
  auto url = std::make_shared<std::string>();
  add_cluster_option(verb, *url);
  return [url, action = std::move(action)] {
    const cluster::ClusterClient client(*url, cluster::cluster_secret(false));
    try {
      client.check_key(false);
    } catch (const store::Unavailable& error) {
      fail(error.what(), url->empty() ? "; start `covey agent` first, or give --cluster" : "");
    }
    return action(client);
  };
}

Action with_job(CLI::App& verb, std::function<int(const cluster::ClusterClient&, const cluster::Job&)> action) {
  auto word = std::make_shared<std::string>();
  verb.add_option("job", *word, "The job's id, a prefix of its id, or its name")->required();
  return with_cluster(verb, [word, action = std::move(action)](const cluster::ClusterClient& client) {
    return action(client, client.find(*word));
  });
}

void print_listing(const nlohmann::ordered_json& rows, const std::vector<std::string>& columns, bool as_json) {
  for (const auto& row : as_json ? rows : nlohmann::ordered_json::array()) std::cout << row.dump() << "\n";
  if (as_json) return;
  std::vector<std::vector<std::string>> lines = {columns};
  for (std::string& heading : lines[0])
    std::ranges::transform(heading, heading.begin(),
                           [](char letter) { return letter == '_' ? ' ' : static_cast<char>(std::toupper(letter)); });
  for (const auto& row : rows) {
    lines.emplace_back();
    for (const std::string& column : columns) {
      std::string cell = row.at(column).is_string() ? row.at(column).get<std::string>() : row.at(column).dump();
      std::ranges::replace_if(cell, [](unsigned char letter) { return std::iscntrl(letter) != 0; }, ' ');
      lines.back().push_back(std::move(cell));
    }
  }
  for (const auto& line : lines) {
    std::ostringstream text;
    for (std::size_t column = 0; column < columns.size(); ++column) {
      const auto widest =
          std::ranges::max(lines, {}, [&](const auto& other) { return other[column].size(); })[column].size();
      text << std::left << std::setw(static_cast<int>(widest) + 2) << line[column];
    }
    std::cout << trim(text.str()) << "\n";
  }
}

}  // namespace covey::cli
