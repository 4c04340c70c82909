#include "server/remote.h"

#include "base/bytes.h"
#include "base/digest.h"
#include "group/communicator.h"
#include "kernels/rule_codec.h"

namespace covey::server {
namespace {

Message about(Kind kind, Message contents, std::int64_t number, double weight) {
  return {make_message(kind, {.form = contents.head.form, .slot = kValues, .number = number, .weight = weight}).head,
          std::move(contents.body)};
}

}  // namespace

Remote::Remote(const Group& group, const Spec& spec, std::span<const Endpoint> servers, int seat)
    : group_(group),
      chunks_(spec.tensors, spec.servers),
      client_(Presence::of(group).connect(servers, !spec.survives_losses())) {
  const std::string name =
      seat == kAnySeat ? cat("a client on ", net::host_name()) : group.communicator()->name(group.rank());
  const std::string text = Writer().put_text(name).bytes() + spec.encode();
  const auto open = [&](int server) {
    return make_message(Kind::open, {.slot = static_cast<std::uint16_t>(server), .number = seat}).with_text(text);
  };
  seat_ = static_cast<int>(client_->ask_all(open, "distribute()")[0].head.number);
}

void Remote::close() { client_->close(std::uncaught_exceptions() == 0); }

void Remote::tell_all(const Message& message) {
  for (int server = 0; server < client_->size(); ++server)
    client_->send(server, {.fill = [message] { return message; }});
}

void Remote::set_rules(std::span<const Rule> rules) {
  if (std::ranges::equal(rules, rules_)) return;
  rules_.assign(rules.begin(), rules.end());
  tell_all(make_message(Kind::rules).with_text(encode_rules(rules)));
}

void Remote::set_members(std::span<const int> seats) {
  tell_all(make_message(Kind::members).with_text(encode_seats(seats)));
}

void Remote::request(Client::Lane lane, std::size_t chunk, Client::Fill fill, Client::OnAnswer on_answer) {
  auto numbered = [chunk, fill = std::move(fill)] {
    Message message = fill();
    message.head.chunk = static_cast<std::uint32_t>(chunk);
    return message;
  };
  client_->send(chunks_[chunk].server, {lane, chunks_[chunk].bytes, std::move(numbered), std::move(on_answer)});
}

Client::OnAnswer Remote::into(Mirror& mirror, std::size_t chunk, Then then) const {
  return [this, &mirror, chunk, then = std::move(then)](const Message& answer) {
    chunks_[chunk].unpack(answer, mirror.data + chunks_[chunk].offset);
    mirror.versions[chunk] = answer.head.number;
    if (then) then();
  };
}

void Remote::push(std::size_t chunk, double weight, Client::Fill gradient, Client::OnAnswer on_answer) {
  request(
      Client::pushes, chunk,
      [weight, gradient = std::move(gradient)] { return about(Kind::push, gradient(), kWantsNothing, weight); },
      std::move(on_answer));
}

void Remote::push(std::size_t chunk, double weight, Client::Fill gradient, Mirror& mirror, Then then) {
  request(
      Client::pushes, chunk,
      [&mirror, chunk, weight, gradient = std::move(gradient)] {
        return about(Kind::push, gradient(), mirror.versions[chunk], weight);
      },
      into(mirror, chunk, std::move(then)));
}

void Remote::apply(std::size_t chunk, double scale, Mirror& mirror) {
  request(
      Client::pulls, chunk, [&mirror, chunk, scale] { return about(Kind::apply, {}, mirror.versions[chunk], scale); },
      into(mirror, chunk));
}

void Remote::fetch(std::size_t chunk, Mirror& mirror, Then then) {
  request(
      Client::pulls, chunk, [&mirror, chunk] { return about(Kind::pull, {}, mirror.versions[chunk], 0); },
      into(mirror, chunk, std::move(then)));
}

void Remote::fetch_unless_same(std::size_t chunk, Mirror& mirror) {
  const std::uint32_t sum = checksum(as_text(std::span(mirror.data + chunks_[chunk].offset, chunks_[chunk].bytes)));
  request(
      Client::pulls, chunk,
      [sum] { return about(Kind::pull, Message().with_text(Writer().put(sum).bytes()), kNoVersion, 0); },
      into(mirror, chunk));
}

void Remote::pull(std::size_t chunk, std::uint16_t slot, Client::OnAnswer on_answer) {
  request(Client::pulls, chunk, [slot] { return make_message(Kind::pull, {.slot = slot}); }, std::move(on_answer));
}

void Remote::store(std::size_t chunk, std::uint16_t slot, std::span<const std::byte> bytes, std::int64_t number) {
  request(
      Client::pulls, chunk,
      [=] { return make_message(Kind::store, {.slot = slot, .number = number}).with_text(as_text(bytes)); },
      [](const Message&) {});
}

void Remote::fetch_all(Mirror& mirror, const Choice& tensors) {
  for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    if (tensors(chunks_[chunk].tensor)) fetch(chunk, mirror);
  }
  wait_for_pulls();
}

void Remote::store_all(const std::byte* values, const Choice& tensors, std::int64_t number) {
  for (std::size_t index = 0; const Chunk& chunk : chunks_.all) {
    if (tensors(chunk.tensor)) store(index, kValues, {values + chunk.offset, chunk.bytes}, number);
    ++index;
  }
  wait_for_pulls();
}

void Remote::ask(Signal signal, std::int64_t number, std::function<void(const Verdict&)> on_verdict) {
  Client::Request request{
      .fill = [=] { return make_message(Kind::gate, {.form = static_cast<std::uint8_t>(signal), .number = number}); }};
  if (on_verdict)
    request.on_answer = [then = std::move(on_verdict)](const Message& answer) { then(Verdict::decode(answer)); };
  client_->send(0, std::move(request));
}

Verdict Remote::ask(Signal signal, std::int64_t number) {
  std::optional<Verdict> result;
  ask(signal, number, [&](const Verdict& verdict) { result = verdict; });
  client_->wait([&] { return result.has_value(); }, "a wait for the other workers", net::Meter::gate);
  return result.value_or(Verdict{});
}

void Remote::ask_all_to_stop() {
  client_->send(0, {.fill = [] { return make_message(Kind::stop); }});
}

}  // namespace covey::server
