find_package(GTest CONFIG REQUIRED)

if(NOT COVEY_SANITIZE)
  add_compile_options(-O0)  # Optimising these takes longer than running them.
endif()

file(GLOB core_sources CONFIGURE_DEPENDS core/*.cpp)
add_executable(core_tests ${core_sources})
target_link_libraries(core_tests PRIVATE covey_engine covey_cluster hwy::hwy GTest::gmock GTest::gtest_main)

add_executable(probe probe.cpp)
target_link_libraries(probe PRIVATE covey_engine ${CMAKE_DL_LIBS})

add_executable(elastic_toy elastic_toy.cpp)
target_link_libraries(elastic_toy PRIVATE covey_engine)

if(COVEY_TORCH)
  file(GLOB torch_sources CONFIGURE_DEPENDS torch/*.cpp)
  add_executable(torch_tests ${torch_sources})
  target_link_libraries(torch_tests PRIVATE covey_torch GTest::gmock GTest::gtest_main)

  add_executable(elastic_loop elastic_loop.cpp)
  target_link_libraries(elastic_loop PRIVATE covey_torch)
endif()

# Built against the installed package by a test; listed here only so that clang-tidy knows how to compile it.
if(COVEY_TORCH)
  add_executable(example EXCLUDE_FROM_ALL ../examples/cpp/train.cpp)
  target_link_libraries(example PRIVATE covey_torch)
endif()
