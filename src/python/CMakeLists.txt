find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN covey ${sources})
target_compile_definitions(_core PRIVATE COVEY_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE covey_engine)
# A framework that was imported first may have loaded an older C++ library.
target_link_options(_core PRIVATE -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL)

if(SKBUILD)
  target_link_options(covey PRIVATE -static-libstdc++ -static-libgcc)
  set(package ${CMAKE_CURRENT_BINARY_DIR})
  set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)  # For libcovey_cuda.so and libcovey_mpi.so.
  set_target_properties(covey PROPERTIES INSTALL_RPATH $ORIGIN/..)
  install(TARGETS _core covey LIBRARY DESTINATION covey COMPONENT wheel RUNTIME DESTINATION covey/bin COMPONENT wheel)
  install(FILES ${package}/_core.pyi DESTINATION covey COMPONENT wheel)
  install(PROGRAMS ${COVEY_BUILT_CUDA_LIBRARY} DESTINATION covey COMPONENT wheel)  # See tools/build_backend.py.
else()
  # A checkout is used in place. This record lets PyTorch find the back end there, as it does in a wheel.
  set(package ${PROJECT_SOURCE_DIR}/python/covey)
  set(record ${PROJECT_BINARY_DIR}/python/covey_checkout-${PROJECT_VERSION}.dist-info)
  file(WRITE ${record}/METADATA "Metadata-Version: 2.1\nName: covey-checkout\nVersion: ${PROJECT_VERSION}\n")
  file(WRITE ${record}/entry_points.txt "[torch.distributed.backends]\ncovey = covey.torch.backend:register\n")
endif()
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
nanobind_add_stub(core_stub MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package} DEPENDS _core)
