// If this does not compile, `pip install .` borrows a compiler and the libraries from conda-forge. The least versions
// are Debian 12's, and Ubuntu 22.04's are older.
#include <httplib.h>
#include <hwy/highway.h>
#include <openssl/opensslv.h>
#include <sqlite3.h>
#include <zlib.h>

#include <CLI/Version.hpp>
#include <nlohmann/json.hpp>

static_assert(_GLIBCXX_RELEASE >= 12);
static_assert(HWY_MAJOR >= 1);
static_assert(OPENSSL_VERSION_MAJOR >= 3);
static_assert(NLOHMANN_JSON_VERSION_MAJOR > 3 || NLOHMANN_JSON_VERSION_MINOR >= 11);
static_assert(CLI11_VERSION_MAJOR > 2 || (CLI11_VERSION_MAJOR == 2 && CLI11_VERSION_MINOR >= 1));
