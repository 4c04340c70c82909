#include "torch/chain_post.h"

#include <ATen/ops/empty.h>

#include "base/bytes.h"

namespace covey::torch {

void ChainPost::send(int rank, const Header& header, const std::vector<at::Tensor>& tensors, std::string_view text) {
  Writer writer;
  writer.put(header).put_text(text).put(tensors.size());
  std::vector<at::Tensor> dense;
  std::vector<std::span<const std::byte>> parts(1);
  for (const at::Tensor& tensor : tensors) {
    writer.put(tensor.scalar_type()).put(tensor.dim());
    for (const std::int64_t length : tensor.sizes()) writer.put(length);
    dense.push_back(tensor.detach().contiguous());
    parts.emplace_back(static_cast<const std::byte*>(dense.back().data_ptr()), dense.back().nbytes());
  }
  parts[0] = std::as_bytes(std::span(writer.bytes()));
  mailbox_->send(rank, parts);
}

std::optional<ChainPost::Message> ChainPost::receive(bool may_wait) {
  const auto arrived = mailbox_->receive(may_wait);
  if (!arrived) return std::nullopt;
  Reader reader(as_text(arrived->bytes.span()));
  Message message{.sender = arrived->sender, .header = reader.get<Header>()};
  message.text = reader.get_text();
  std::vector<std::pair<at::ScalarType, std::vector<std::int64_t>>> forms;
  for (auto count = reader.get<std::size_t>(); count > 0; --count) {
    auto& [type, shape] = forms.emplace_back(reader.get<at::ScalarType>(), std::vector<std::int64_t>());
    for (auto dimensions = reader.get<std::int64_t>(); dimensions > 0; --dimensions)
      shape.push_back(reader.get<std::int64_t>());
  }
  for (const auto& [type, shape] : forms) {
    reader.get_raw(reader.rest().size() % kCacheLine);
    if (type < at::ScalarType::Byte || type >= at::ScalarType::Undefined)
      fail("a stage sent a tensor of no known type");
    // A meta tensor checks the shape and takes no memory, so the bytes are known to be there before any is allocated.
    const std::string_view bytes = reader.get_raw(at::empty(shape, at::dtype(type).device(at::kMeta)).nbytes());
    message.tensors.push_back(at::empty(shape, type));
    bytes.copy(static_cast<char*>(message.tensors.back().data_ptr()), bytes.size());
  }
  return message;
}

}  // namespace covey::torch
