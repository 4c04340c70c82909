# Defines LibTorch::cpu from an unpacked LibTorch, a conda environment, or the `torch` package of the Python on PATH.
# PyTorch's own TorchConfig.cmake is not used: from a CUDA wheel it demands a CUDA toolkit even for CPU code.
find_program(LibTorch_PYTHON NAMES python3 python)
execute_process(
  COMMAND ${LibTorch_PYTHON} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE _package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)

find_path(LibTorch_INCLUDE_DIR torch/library.h HINTS ${_package}/include)
find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${_package}/lib)
find_library(LibTorch_C10_LIBRARY c10 HINTS ${_package}/lib)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY LibTorch_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Put a Python that has PyTorch on PATH, or add an unpacked LibTorch to CMAKE_PREFIX_PATH.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED)
  target_include_directories(LibTorch::cpu INTERFACE
    ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
  target_link_libraries(LibTorch::cpu INTERFACE ${LibTorch_CPU_LIBRARY} ${LibTorch_C10_LIBRARY})
  # Where it has CUDA, that part only registers its operators, so a linker would drop it.
  cmake_path(REPLACE_FILENAME LibTorch_CPU_LIBRARY libtorch_cuda.so OUTPUT_VARIABLE _cuda)
  if(EXISTS ${_cuda})
    target_link_libraries(LibTorch::cpu INTERFACE -Wl,--push-state,--no-as-needed ${_cuda} -Wl,--pop-state)
    target_link_options(LibTorch::cpu INTERFACE LINKER:--allow-shlib-undefined)
  endif()
endif()
