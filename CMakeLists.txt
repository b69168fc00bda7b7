cmake_minimum_required(VERSION 3.21)
file(STRINGS xqa/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version}")
project(xqa VERSION ${version} LANGUAGES CXX)

set(XQA_PACKAGE_DIR "" CACHE PATH "Build the Python extension into this folder; empty for the C++ core alone")
set(XQA_NVRTC "libnvrtc.so.13" CACHE STRING "The NVRTC library that compiles the cubins")
option(XQA_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(XQA_CCACHE ccache)
if(XQA_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${XQA_CCACHE}")
endif()

add_compile_options(-Wall -Wextra -Werror=switch)
include_directories(csrc csrc/include)
if(XQA_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)

# The core. It links to neither torch nor CUDA: the driver and NVRTC are opened on first use.
file(GLOB core_sources CONFIGURE_DEPENDS csrc/*.cpp csrc/call/*.cpp csrc/runner/*.cpp csrc/cuda/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "default_toolchain")
add_library(xqa STATIC ${core_sources})
add_library(xqa::xqa ALIAS xqa)
# The checks and the plan are many small functions, which every call runs: in one unit they are inlined into a few.
file(GLOB check_sources csrc/call/*.cpp csrc/runner/*.cpp)
file(GLOB plan_sources csrc/cuda/plan.cpp csrc/cuda/grid.cpp csrc/cuda/kernel_*.cpp)
set_source_files_properties(${check_sources} PROPERTIES UNITY_GROUP checks)
set_source_files_properties(${plan_sources} PROPERTIES UNITY_GROUP plan)
set_target_properties(xqa PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(xqa INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>")
target_compile_features(xqa INTERFACE cxx_std_17)
add_subdirectory(csrc/cpu)
target_link_libraries(xqa PRIVATE $<BUILD_INTERFACE:xqa_cpu> Threads::Threads ${CMAKE_DL_LIBS})

include(cmake/xqaPaths.cmake)
if(XQA_PACKAGE_DIR)
  set(cubin_dir "${XQA_PACKAGE_DIR}/_cubins")
  xqa_add_paths(csrc/cuda/default_toolchain.cpp "" "" "")
else()
  set(cubin_dir "${PROJECT_BINARY_DIR}/cubins")
  xqa_add_paths(csrc/cuda/default_toolchain.cpp "${cubin_dir}" "${PROJECT_SOURCE_DIR}/csrc" "${XQA_NVRTC}")
endif()
target_link_libraries(xqa PRIVATE $<BUILD_INTERFACE:xqa_paths>)

# The precompiled kernels, built on request. The tool itself works out which are stale.
add_executable(xqa_precompile EXCLUDE_FROM_ALL csrc/tools/precompile.cpp)
target_link_libraries(xqa_precompile PRIVATE xqa)
add_custom_target(xqa_cubins
  COMMAND xqa_precompile "${XQA_NVRTC}" "${PROJECT_SOURCE_DIR}/csrc" "${cubin_dir}" USES_TERMINAL VERBATIM)

if(XQA_PACKAGE_DIR)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
    OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX REPLACE "^'(.*)'$" "\\1" pybind11_DIR "${pybind11_DIR}")  # it quotes a path that has spaces
  find_package(pybind11 CONFIG REQUIRED)

  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp csrc/probes/*.cpp)
  pybind11_add_module(_C NO_EXTRAS ${binding_sources})
  target_link_libraries(_C PRIVATE xqa)
  target_compile_options(_C PRIVATE -fno-plt)  # it calls the interpreter a hundred times for each call
  target_compile_definitions(_C PRIVATE $<TARGET_PROPERTY:xqa_cpu,COMPILE_DEFINITIONS>)  # the probes follow its paths
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${XQA_PACKAGE_DIR}")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT XQA_PACKAGE_DIR)
  include(cmake/install.cmake)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
