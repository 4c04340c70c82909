#include "server/accountant.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "base/files.h"
#include "base/text.h"
#include "covey/privacy.h"

namespace covey::server {
namespace {

// The format of the privacy record fixes these Rényi orders.
const std::vector<double>& orders() {
  static const std::vector<double> kOrders = [] {
    std::vector<double> all;
    for (int tenths = 11; tenths < 110; ++tenths) all.push_back(tenths / 10.0);
    for (int order = 12; order < 64; ++order) all.push_back(order);
    return all;
  }();
  return kOrders;
}

double log_erfc(double x) {
  constexpr double kUnderflowsFrom = 25;
  if (x < kUnderflowsFrom) return std::log(std::erfc(x));
  return -x * x - std::log(x * std::sqrt(std::numbers::pi)) + std::log1p(-0.5 / (x * x) + 0.75 / std::pow(x, 4));
}

// A sum of terms that are given as logarithms.
class LogSum {
 public:
  void add(double sign, double logarithm) {
    if (logarithm > top_) scaled_ *= std::exp(std::exchange(top_, logarithm) - logarithm);
    scaled_ += sign * std::exp(logarithm - top_);
  }
  [[nodiscard]] double logarithm() const { return top_ + std::log(scaled_); }

 private:
  double top_ = std::numeric_limits<double>::lowest();
  double scaled_ = 0;
};

// The moment's binomial series, as in Mironov, Talwar and Zhang (2019). For a fractional order it has no last term, and
// is taken on either side of the point `border` where the two Gaussians weigh the same.
double divergence(double q, double sigma, double order) {
  if (q == 1) return order / (2 * sigma * sigma);
  const auto term = [&](double i) {
    return i * std::log(q) + (order - i) * std::log1p(-q) + (i * i - i) / (2 * sigma * sigma);
  };
  const auto tail = [&](double x) { return log_erfc(x / (sigma * std::numbers::sqrt2)) - std::numbers::ln2; };
  const bool whole = order == std::floor(order);
  const double border = sigma * sigma * std::log(1 / q - 1) + 0.5;
  constexpr double kNegligible = -30;
  LogSum moment;
  double binomial = 0;
  double sign = 1;
  for (int i = 0; !whole || i <= order; ++i) {
    const double below = binomial + term(i) + (whole ? 0 : tail(i - border));
    const double above = binomial + term(order - i) + tail(border - (order - i));
    moment.add(sign, below);
    if (!whole) moment.add(sign, above);
    if (i > order && std::max(below, above) < kNegligible) break;
    binomial += std::log(std::abs(order - i) / (i + 1));
    if (i > order) sign = -sign;
  }
  return std::max(0.0, moment.logarithm()) / (order - 1);
}

}  // namespace

Accountant::Accountant(double fraction, const Privacy& privacy) : privacy_(privacy), spent_(orders().size()) {
  if (!(fraction > 0 && fraction <= 1)) fail("the fraction of clients is ", fraction, "; it must be above 0, up to 1");
  if (!(privacy.noise >= 1e-3 && privacy.noise <= 1e3))
    fail("the noise is ", privacy.noise, " times the clipping norm; it must be from 0.001 to 1000");
  if (!(privacy.delta > 0 && privacy.delta < 1)) fail("delta is ", privacy.delta, "; it must be between 0 and 1");
  for (const double order : orders()) cost_.push_back(divergence(fraction, privacy.noise, order));
}

double Accountant::epsilon(std::int64_t more) const {
  const std::scoped_lock lock(mutex_);
  if (more == 0 && spent_.back() == 0) return 0;
  double least = std::numeric_limits<double>::infinity();
  for (std::size_t index = 0; const double order : orders()) {
    const double total = spent_[index] + static_cast<double>(more) * cost_[index];
    least = std::min(least, total - std::log(privacy_.delta * order) / (order - 1) + std::log1p(-1 / order));
    ++index;
  }
  return std::max(0.0, least);
}

void Accountant::spend_a_round() {
  const std::scoped_lock lock(mutex_);
  std::ranges::transform(spent_, cost_, spent_.begin(), std::plus<>());
  std::erase_if(folders_, [](const auto& folder) { return !std::filesystem::exists(folder); });
  for (const auto& folder : folders_) write(folder);
}

void Accountant::write(const std::filesystem::path& folder) const {
  replace_file(folder / kFile, nlohmann::json{{"version", kVersion}, {"divergences", spent_}}.dump() + "\n");
}

void Accountant::keep_record_in(const std::filesystem::path& folder) {
  const std::scoped_lock lock(mutex_);
  const auto absolute = std::filesystem::absolute(folder);
  std::filesystem::create_directories(absolute);
  write(absolute);
  folders_.insert(absolute);
}

void Accountant::resume_from(const std::filesystem::path& folder) {
  const auto path = folder / kFile;
  if (!std::filesystem::exists(path)) return;
  std::vector<double> saved;
  try {
    const auto record = nlohmann::json::parse(read_file(path, 64 * kKiB));
    if (record.at("version") != kVersion) fail(path.string(), " was written by a newer Covey");
    saved = record.at("divergences").get<std::vector<double>>();
  } catch (const nlohmann::json::exception& error) {
    fail(path.string(), " is damaged: ", error.what());
  }
  if (saved.size() != orders().size()) fail(path.string(), " is damaged: it has ", saved.size(), " divergences");
  const std::scoped_lock lock(mutex_);
  std::ranges::transform(spent_, saved, spent_.begin(), std::ranges::max);
}

}  // namespace covey::server

double covey::privacy_epsilon(double fraction, double noise, std::int64_t rounds, double delta) {
  if (rounds < 0) fail("rounds is ", rounds, "; it must be 0 or more");
  return server::Accountant(fraction, {.noise = noise, .delta = delta}).epsilon(rounds);
}
