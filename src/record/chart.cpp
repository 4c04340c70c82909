#include <cmath>
#include <iomanip>

#include "base/elements.h"
#include "base/text.h"
#include "record/html.h"

namespace covey::record {
namespace {

using Point = History::Point;

constexpr double kLeft = 56, kRight = 468, kTop = 10, kBottom = 206;
constexpr int kColours = 6;

// Round numbers that cover a range.
struct Axis {
  Axis(double least, double most, double least_tick) {
    constexpr double kLargest = 1e300;
    least = std::clamp(least, -kLargest, kLargest);
    most = std::clamp(most, -kLargest, kLargest);
    const double rough = std::max({(most - least) / 5, least_tick, 1e-4 * std::abs(most)});
    const double power = std::pow(10, std::floor(std::log10(rough)));
    tick = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    first = std::floor(least / tick);
    ticks = std::max(1, static_cast<int>(std::ceil(most / tick) - first));
  }

  [[nodiscard]] double value_at(int index) const { return (first + index) * tick; }
  [[nodiscard]] std::string place(double value, double from, double to) const {
    return fixed(from + (value / tick - first) / ticks * (to - from), 1);
  }

  double tick;
  double first;
  int ticks;
};

// Averages neighbouring points, so that a long run's page stays small.
std::vector<Point> thinned(const std::vector<Point>& points) {
  constexpr std::size_t kMaxPoints = 400;
  const std::size_t stride = ceil_div(points.size(), kMaxPoints);
  std::vector<Point> means;
  for (std::size_t first = 0; first < points.size(); first += stride) {
    const auto run = std::span(points).subspan(first, std::min(stride, points.size() - first));
    means.push_back({run.back().step, 0});
    for (const Point& point : run) means.back().value += point.value / static_cast<double>(run.size());
  }
  return means;
}

std::string grid(const Axis& x, const Axis& y) {
  std::string marks;
  for (int index = 0; index <= y.ticks; ++index) {
    const std::string at = y.place(y.value_at(index), kBottom, kTop);
    marks += cat("<path class=grid d='M", kLeft, " ", at, "H", kRight, "'/><text class=y x=", kLeft - 8, " y=", at, ">",
                 y.value_at(index), "</text>");
  }
  for (int index = 0; index <= x.ticks; ++index) {
    marks += cat("<text class=x x=", x.place(x.value_at(index), kLeft, kRight), " y=", kBottom + 18, ">",
                 fixed(x.value_at(index), 0), "</text>");
  }
  return cat(marks, "<text class=x x=", (kLeft + kRight) / 2, " y=", kBottom + 34, ">step</text>");
}

}  // namespace

std::string chart_of(const History& run, const std::string& title, const std::vector<std::string>& names) {
  constexpr std::size_t kMaxDots = 40;
  std::vector<std::vector<Point>> lines;
  std::vector<Point> all;
  for (const std::string& name : names)
    std::ranges::copy(lines.emplace_back(thinned(run.curves.at(name))), std::back_inserter(all));
  const auto [low, high] = std::ranges::minmax(all, {}, &Point::value);
  const Axis x(0, static_cast<double>(std::ranges::max(all, {}, &Point::step).step), 1);
  const Axis y(low.value, high.value, 1e-12);
  std::string drawing = grid(x, y);
  std::string legend;
  for (std::size_t index = 0; index < names.size(); ++index) {
    const std::string colour = cat("c", index % kColours);
    std::string path;
    for (const auto& [step, value] : lines[index]) {
      const std::array at = {x.place(static_cast<double>(step), kLeft, kRight), y.place(value, kBottom, kTop)};
      path += cat(at[0], ",", at[1], " ");
      if (lines[index].size() > kMaxDots) continue;
      drawing += cat("<circle class=", colour, " r=3 cx=", at[0], " cy=", at[1], "><title>step ", step, ": ", value,
                     "</title></circle>");
    }
    drawing += cat("<polyline class=", colour, " points='", path, "'/>");
    legend += cat("<span><i class=", colour, "></i>", escaped(names[index]), " <b>", std::setprecision(4),
                  run.curves.at(names[index]).back().value, "</b></span>");
  }
  return cat("<figure><h3>", escaped(title), "</h3><svg viewBox='0 0 492 246' role=img aria-label=\"", escaped(title),
             "\">", drawing, "</svg><figcaption class=legend>", legend, "</figcaption></figure>");
}

}  // namespace covey::record
