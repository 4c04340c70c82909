#pragma once

#include <stdexcept>

namespace covey {

/// Covey throws this when it refuses something or cannot finish it. The message names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Another rank died, froze, left or gave up. The group cannot be used again.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// Ranks made different calls. The group cannot be used again.
class MismatchError : public Error {
 public:
  using Error::Error;
};

}  // namespace covey
