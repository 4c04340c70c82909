include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Covey)

install(DIRECTORY include/covey TYPE INCLUDE)
install(EXPORT CoveyTargets NAMESPACE Covey:: DESTINATION ${package_dir})
configure_package_config_file(cmake/CoveyConfig.cmake.in CoveyConfig.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(CoveyConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/CoveyConfig.cmake ${PROJECT_BINARY_DIR}/CoveyConfigVersion.cmake
              cmake/FindLibTorch.cmake DESTINATION ${package_dir})
