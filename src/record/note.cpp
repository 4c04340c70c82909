#include "record/note.h"

#include <cmath>
#include <cstring>

#include "base/bytes.h"

namespace covey::record {
namespace {

double get_amount(Reader& reader) {
  const auto value = reader.get<double>();
  if (!std::isfinite(value) || value < 0) fail("a note holds ", value, " where an amount is due");
  return value;
}

}  // namespace

void Effort::add(const Effort& other, double weight) {
  for (const auto part : {&Effort::steps, &Effort::compute, &Effort::transfer, &Effort::waiting})
    this->*part += weight * other.*part;
}

bool ByRank::operator()(const std::string& left, const std::string& right) const {
  return strverscmp(left.c_str(), right.c_str()) < 0;
}

Effort total_of(const Efforts& efforts) {
  Effort total;
  for (const auto& [worker, effort] : efforts) total.add(effort);
  return total;
}

Pace pace_of(const Efforts& efforts) {
  // Workers that take turns at being the slowest all wait a little, and none of them is to blame.
  constexpr double kNoticeable = 0.15;
  constexpr double kTimesItsOwn = 3;
  Effort others = total_of(efforts);
  Pace pace{.waiting = others.share_of(&Effort::transfer) + others.share_of(&Effort::waiting)};
  if (efforts.size() < 2) return pace;
  const auto waits = [](const auto& entry) { return entry.second.share_of(&Effort::waiting); };
  const auto least = std::ranges::min_element(efforts, {}, waits);
  others.add(least->second, -1);
  if (others.share_of(&Effort::waiting) > std::max(kNoticeable, kTimesItsOwn * waits(*least)))
    pace.laggard = least->first;
  return pace;
}

std::string Note::encode() const {
  Writer writer;
  writer.put_text(worker).put_text(host).put(sent_at).put(effort).put(peak_memory).put<std::uint64_t>(traffic.size());
  for (const auto& [link, bytes] : traffic) writer.put_text(link.first).put_text(link.second).put(bytes);
  for (const Span& span : spans)
    writer.put_text(span.name).put(span.began).put(span.ended).put(span.step).put<std::uint8_t>(span.is_wait);
  return writer.bytes();
}

Note Note::decode(std::string_view bytes) {
  Reader reader(bytes);
  Note note{.worker = reader.get_text(),
            .host = reader.get_text(),
            .sent_at = get_amount(reader),
            .effort = {get_amount(reader), get_amount(reader), get_amount(reader), get_amount(reader)},
            .peak_memory = get_amount(reader)};
  for (auto links = reader.get<std::uint64_t>(); links > 0; --links) {
    const std::pair link{reader.get_text(), reader.get_text()};
    note.traffic[link] = get_amount(reader);
  }
  while (!reader.rest().empty()) {
    note.spans.push_back({reader.get_text(), get_amount(reader), get_amount(reader), reader.get<std::int64_t>(),
                          reader.get<std::uint8_t>() != 0});
  }
  return note;
}

}  // namespace covey::record
