# For scripts/test-arm. On the machine that builds, the Python tests cover more.
cmake_minimum_required(VERSION 3.21)
project(xqa_kernel_test LANGUAGES CXX)
set(CMAKE_BUILD_TYPE Release)

add_subdirectory(../.. xqa)
add_executable(kernel_test kernel_test.cpp)
target_link_libraries(kernel_test PRIVATE xqa::xqa)
