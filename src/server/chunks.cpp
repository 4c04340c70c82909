#include "server/chunks.h"

#include <numeric>

#include "base/bytes.h"
#include "kernels/codec.h"

namespace covey::server {
namespace {

constexpr std::array<std::pair<Form, Compression>, 2> kCodecs = {
    {{Form::bfloat16, Compression::bfloat16}, {Form::int8, Compression::int8}}};

// values += sign * the change that the message holds
void add_change(const Chunk& chunk, const Message& message, float sign, float* values) {
  const Compression codec = codec_of(message);
  if (chunk.dtype != DType::float32 || message.text().size() != kernels::encoded_bytes(codec, chunk.count()))
    fail("a chunk of an invalid form or length");
  std::vector<float> change(chunk.count());
  kernels::decode(codec, message.body.data, change.size(), change.data());
  for (std::size_t i = 0; i < change.size(); ++i) values[i] += sign * change[i];
}

}  // namespace

Form form_of(Compression codec) {
  for (const auto& [form, of_form] : kCodecs) {
    if (of_form == codec) return form;
  }
  return Form::dense;
}

Compression codec_of(const Message& message) {
  for (const auto& [form, codec] : kCodecs) {
    if (form == form_of(message)) return codec;
  }
  return Compression::none;
}

Message Chunk::pack(const std::byte* values, const std::function<bool(std::size_t row)>& wanted) const {
  std::vector<std::uint8_t> flags(rows());
  for (std::size_t row = 0; row < flags.size(); ++row) flags[row] = wanted(row);
  const std::size_t packed = flags.size() + row_bytes * std::ranges::count(flags, 1);
  const bool dense = flags.empty() || packed >= bytes;
  Message message{{.form = static_cast<std::uint8_t>(dense ? Form::dense : Form::rows)}};
  if (dense) {
    std::copy_n(values, bytes, message.make_room(bytes));
  } else if (packed > flags.size()) {
    std::byte* to = std::ranges::copy(std::as_bytes(std::span(flags)), message.make_room(packed)).out;
    for (std::size_t row = 0; row < flags.size(); ++row) {
      if (flags[row] != 0) to = std::copy_n(values + row * row_bytes, row_bytes, to);
    }
  }
  return message;
}

Message Chunk::pack_gradient(const std::byte* values) const {
  if (all_zero({values, bytes})) return zeros();
  return pack(values, [&](std::size_t row) { return !all_zero({values + row * row_bytes, row_bytes}); });
}

Message Chunk::pack_gradient(std::span<const kernels::Term> sum) const {
  Message whole{{.form = static_cast<std::uint8_t>(Form::dense)}};
  kernels::combine({dtype, count(), Op::sum, sum}, std::array{whole.make_room(bytes)});
  return rows() == 0 ? whole : pack_gradient(whole.body.data);
}

Message Chunk::pack_encoded(Compression codec, float* residual) const {
  Message message{{.form = static_cast<std::uint8_t>(form_of(codec))}};
  kernels::encode(codec, residual, count(), message.make_room(kernels::encoded_bytes(codec, count())));
  add_change(*this, message, -1, residual);
  return message;
}

void Chunk::unpack(const Message& message, std::byte* values) const {
  if (codec_of(message) != Compression::none) return add_change(*this, message, 1, reinterpret_cast<float*>(values));
  Reader reader(message.text());
  const auto take = [&](std::byte* to, std::size_t size) { std::memcpy(to, reader.get_raw(size).data(), size); };
  if (form_of(message) == Form::dense) {
    take(values, bytes);
  } else if (form_of(message) == Form::rows && !reader.rest().empty()) {
    const std::string_view flags = reader.get_raw(rows());
    for (std::size_t row = 0; row < flags.size(); ++row) {
      if (flags[row] != 0) take(values + row * row_bytes, row_bytes);
    }
  }
  if (!reader.rest().empty() || form_of(message) > Form::rows) fail("a chunk of an invalid form or length");
}

Matrix Chunk::unpack_gradient(const Message& message) const {
  if (form_of(message) == Form::dense ? message.text().size() == bytes : message.text().empty()) return message.body;
  Matrix whole = Matrix::allocate(1, bytes, DType::uint8);
  std::ranges::fill(whole.span(), std::byte{});
  unpack(message, whole.data);
  return whole;
}

Chunks::Chunks(std::span<const Extent> tensors, int servers) : shares(servers) {
  std::size_t total = 0;
  for (const Extent& tensor : tensors) total += round_up(tensor.bytes, kCacheLine);
  const std::size_t even = ceil_div(total, servers);
  for (const Extent& tensor : tensors) {
    const std::size_t of_rows = std::lcm(tensor.row_bytes, kCacheLine);
    const bool has_rows = of_rows > 0 && of_rows <= kMaxChunkBytes;
    const std::size_t unit = has_rows ? of_rows : kCacheLine;
    first_of.push_back(all.size());
    for (std::size_t done = 0; done < tensor.bytes; done += all.back().bytes) {
      const auto emptiest = std::ranges::min_element(shares);
      const std::size_t room = std::max(unit, std::min(kMaxChunkBytes, even - *emptiest) / unit * unit);
      const std::size_t filled = std::min(room, tensor.bytes - done);
      all.push_back({.tensor = first_of.size() - 1,
                     .server = static_cast<int>(emptiest - shares.begin()),
                     .dtype = tensor.dtype,
                     .offset = bytes,
                     .bytes = round_up(filled, kCacheLine),
                     .filled = filled,
                     .row_bytes = has_rows ? tensor.row_bytes : 0,
                     .is_dormant = tensor.is_dormant});
      *emptiest += all.back().bytes;
      bytes += all.back().bytes;
    }
  }
  first_of.push_back(all.size());
}

}  // namespace covey::server
