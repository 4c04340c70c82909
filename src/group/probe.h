#pragma once

#include "group/roster.h"
#include "net/handshake.h"

namespace covey {

enum class Reach : std::uint8_t {
  answers,  ///< Its host takes a connection to that port, and a few full packets. The process may be frozen.
  refuses,  ///< At every address, so the process is gone.
  silent
};

/// Whether the server at HOST:PORT itself answers. A frozen one does not, although its kernel takes the connection.
bool server_answers(const std::string& endpoint, const net::Secret& secret);

/// Whether this process listens on the port of another one, who must then be dead although a probe gets an answer.
bool has_taken_port_of(const Member& other, const Member& own);

/// Tests whether a process on `own_host` can reach `member`.
Reach probe(const Member& member, const std::string& own_host);

}  // namespace covey
