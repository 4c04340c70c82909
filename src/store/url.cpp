#include "store/url.h"

#include <array>
#include <filesystem>

#include "base/digest.h"
#include "base/environment.h"
#include "base/text.h"

namespace covey::store {
namespace {

constexpr int kIgnitePort = 10800;

std::string unescape(std::string_view text) {
  std::string plain;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = text[at] == '%' && at + 2 < text.size() ? from_hex(text.substr(at + 1, 2)) : std::nullopt;
    plain += byte ? byte->front() : text[at];
    at += byte ? 2 : 0;
  }
  return plain;
}

std::string escape(std::string_view text) {
  std::string escaped;
  for (const char letter : text)
    escaped +=
        std::isalnum(static_cast<unsigned char>(letter)) != 0 ? std::string(1, letter) : "%" + to_hex({&letter, 1});
  return escaped;
}

// Removes the first `mark` and all after it from `text`, and returns what followed it.
std::string_view cut_at(std::string_view& text, char mark) {
  const auto at = std::min(text.find(mark), text.size());
  const std::string_view rest = text.substr(std::min(at + 1, text.size()));
  text = text.substr(0, at);
  return rest;
}

void read_options(std::string_view query, net::Certificates& files) {
  for (const std::string& option : split(query, '&')) {
    std::string_view name = option;
    const std::string value = unescape(cut_at(name, '='));
    const std::array places = {&files.authority, &files.own, &files.own_key};
    *places.at(parse_choice<std::size_t>("option of the address", name, std::array{"ca", "cert", "key"})) = value;
  }
}

}  // namespace

Url Url::parse(std::string_view text) {
  enum class Scheme : std::uint8_t { covey, ignite, ignites } scheme = Scheme::covey;
  text = trim(text);
  if (const auto end = text.find("://"); end != std::string_view::npos) {
    scheme = parse_choice<Scheme>("kind of cluster", text.substr(0, end), std::array{"covey", "ignite", "ignites"});
    text.remove_prefix(end + 3);
  }
  Url url{.is_ignite = scheme != Scheme::covey, .password = get_variable("COVEY_IGNITE_PASSWORD").value_or("")};
  const std::string_view query = cut_at(text, '?');
  if (scheme == Scheme::ignites || !query.empty()) url.tls.emplace();
  if (url.tls && !query.empty()) read_options(query, *url.tls);
  if (const auto end = text.rfind('@'); end != std::string_view::npos) {
    std::string_view user = text.substr(0, end);
    if (const std::string_view password = cut_at(user, ':'); !password.empty()) url.password = unescape(password);
    url.user = unescape(user);
    text.remove_prefix(end + 1);
  }
  url.name = unescape(cut_at(text, '/'));
  for (const std::string& node : split(text, ','))
    url.nodes.push_back(net::parse_endpoint(node, "a cluster's address", url.is_ignite ? kIgnitePort : kEmbeddedPort));
  if (url.nodes.empty()) fail("a cluster's address needs a host, as in ignite://a,b,c or covey://a");
  if (!url.is_ignite && (url.nodes.size() > 1 || url.tls || !url.user.empty() || !url.name.empty()))
    fail("an embedded store's address is covey://HOST[:PORT] and no more; Ignite's begins with ignite://");
  return url;
}

std::string Url::text() const {
  std::vector<std::string> texts(nodes.size());
  std::ranges::transform(nodes, texts.begin(), &net::Endpoint::text);
  return cat(!is_ignite ? "covey" : tls ? "ignites" : "ignite", "://", join(texts, ","), name.empty() ? "" : "/", name);
}

std::string Url::whole_text() const {
  std::string whole = text();
  if (!user.empty()) whole.insert(whole.find("://") + 3, cat(escape(user), ":", escape(password), "@"));
  if (!tls) return whole;
  const auto file = [](const std::string& path) {
    return path.empty() ? "" : escape(std::filesystem::absolute(path).string());
  };
  return cat(whole, "?ca=", file(tls->authority), "&cert=", file(tls->own), "&key=", file(tls->own_key));
}

}  // namespace covey::store
