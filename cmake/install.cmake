# `cmake --install`: the library, its headers, the kernels, and a package for find_package(xqa).
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(data_dir "${CMAKE_INSTALL_DATADIR}/xqa")
set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/xqa")

install(TARGETS xqa EXPORT xqaTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY csrc/include/xqa TYPE INCLUDE)
install(DIRECTORY csrc/common csrc/kernels DESTINATION "${data_dir}")
install(DIRECTORY "${cubin_dir}" DESTINATION "${data_dir}" OPTIONAL)
install(FILES csrc/cuda/default_toolchain.cpp DESTINATION "${data_dir}")

configure_package_config_file(cmake/xqaConfig.cmake.in xqaConfig.cmake
  INSTALL_DESTINATION "${config_dir}" PATH_VARS data_dir)
write_basic_package_version_file(xqaConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT xqaTargets NAMESPACE xqa:: DESTINATION "${config_dir}")
install(FILES cmake/xqaPaths.cmake "${PROJECT_BINARY_DIR}/xqaConfig.cmake" "${PROJECT_BINARY_DIR}/xqaConfigVersion.cmake"
  DESTINATION "${config_dir}")
