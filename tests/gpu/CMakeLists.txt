# These need no GoogleTest, so that they build from the bundle.
add_library(emulated_gpu MODULE emulator.cpp)
target_link_libraries(emulated_gpu PRIVATE covey_kernels)
target_compile_options(emulated_gpu PRIVATE -ffp-contract=off -fno-strict-aliasing)
target_link_options(emulated_gpu PRIVATE LINKER:--exclude-libs,ALL)

add_executable(gpu_kernels kernels.cpp)
target_link_libraries(gpu_kernels PRIVATE covey_gpu)

if(COVEY_TORCH)
  add_executable(gpu_loop loop.cpp)
  target_link_libraries(gpu_loop PRIVATE covey_torch)
endif()
