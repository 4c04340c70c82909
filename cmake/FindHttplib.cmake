# Defines httplib::httplib. Its own CMake package would add TLS and compression, which a page on loopback does not need.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
add_library(httplib::httplib INTERFACE IMPORTED)
if(HTTPLIB_INCLUDE_DIR STREQUAL "/usr/include")  # Debian and Ubuntu have moved the header's code into a library.
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)
  target_link_libraries(httplib::httplib INTERFACE PkgConfig::httplib)
else()
  target_include_directories(httplib::httplib INTERFACE ${HTTPLIB_INCLUDE_DIR})
endif()
set(Httplib_FOUND TRUE)
