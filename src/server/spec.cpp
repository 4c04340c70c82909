#include "server/spec.h"

#include "base/bytes.h"

namespace covey::server {

std::string Spec::encode() const {
  Writer writer;
  writer.put(id).put(servers).put(seats).put(duty).put(op).put(privacy).put_text(terms);
  writer.put(waiting.kind).put(waiting.staleness).put(waiting.warm_start).put(waiting.backups);
  writer.put(waiting.fraction).put(waiting.round_seconds).put(codec);
  for (const Extent& tensor : tensors)
    writer.put(tensor.dtype).put(tensor.bytes).put(tensor.row_bytes).put<std::uint8_t>(tensor.is_dormant);
  return writer.bytes();
}

Spec Spec::decode(std::string_view bytes) {
  Reader reader(bytes);
  Spec spec{.id = reader.get<std::uint64_t>(),
            .servers = reader.get<int>(),
            .seats = reader.get<int>(),
            .duty = reader.get<Duty>(),
            .op = reader.get<Op>()};
  spec.privacy = reader.get<Privacy>();
  spec.terms = reader.get_text();
  spec.waiting = {reader.get<Waiting::Kind>(), reader.get<std::int64_t>(), reader.get<std::int64_t>(),
                  reader.get<std::int64_t>(),  reader.get<double>(),       reader.get<double>()};
  spec.codec = reader.get<Compression>();
  const Waiting& waiting = spec.waiting;
  if ((spec.codec != Compression::none && form_of(spec.codec) == Form::dense) || spec.servers < 1 ||
      spec.servers > kMaxServers || spec.seats < 1 || spec.seats > kMaxSeats || spec.duty > Duty::update ||
      spec.op > Op::max || waiting.kind > Waiting::Kind::sampled ||
      std::min({waiting.staleness, waiting.warm_start, waiting.backups}) < 0) {
    fail("invalid settings");
  }
  for (std::size_t total = 0; !reader.rest().empty(); total += spec.tensors.back().bytes) {
    const Extent tensor{reader.get<DType>(), reader.get<std::size_t>(), reader.get<std::size_t>(),
                        reader.get<std::uint8_t>() != 0};
    if (!is_float(tensor.dtype) || tensor.row_bytes > tensor.bytes) fail("an invalid tensor");
    if (tensor.bytes > kMaxBytes - total || spec.tensors.size() == kMaxTensors)
      fail("a model past the limits of ", kMaxTensors, " tensors and ", kMaxBytes, " bytes");
    spec.tensors.push_back(tensor);
  }
  return spec;
}

}  // namespace covey::server
