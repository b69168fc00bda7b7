# A user's project: the manual's example and the core's test, against an installed tree.
cmake_minimum_required(VERSION 3.21)
project(user LANGUAGES CXX)
find_package(xqa 0.1 REQUIRED)

file(READ ../../../docs/cpp.md page)
string(REGEX MATCH "```cpp\n([^`]*)```" _ "${page}")
file(WRITE "${PROJECT_BINARY_DIR}/example.cpp" "${CMAKE_MATCH_1}")
add_executable(example "${PROJECT_BINARY_DIR}/example.cpp")
target_link_libraries(example PRIVATE xqa::xqa)

add_executable(core_test ../core_test.cpp)
target_link_libraries(core_test PRIVATE xqa::xqa ${CMAKE_DL_LIBS})
