# What `pip install .` borrows on a machine that has conda and lacks the C++ libraries.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler
  - cli11
  - nlohmann_json
  - libhwy
  - libsqlite
  - openssl
  - zlib
