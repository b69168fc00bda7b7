add_executable(fuzz fuzz.cpp)
target_link_libraries(fuzz PRIVATE xqa::xqa ${CMAKE_DL_LIBS})
add_test(NAME fuzz COMMAND fuzz 0 4000)

# The rest is built as a user would, against an installed tree.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
set(user "${CMAKE_CURRENT_BINARY_DIR}/user")
get_directory_property(link_options LINK_OPTIONS)
list(JOIN link_options " " link_options)
add_test(NAME install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
add_test(NAME example COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${CMAKE_CURRENT_SOURCE_DIR}/installed" "${user}"
  --build-generator "${CMAKE_GENERATOR}"
  --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DXQA_NVRTC=${XQA_NVRTC}" "-DCMAKE_CXX_FLAGS=${link_options}"
  --test-command example)
add_test(NAME core_on_cpu COMMAND "${user}/core_test" cpu)
add_test(NAME core_on_simulated_gpu COMMAND "${PROJECT_SOURCE_DIR}/tests/ptxsim/run" "${user}/core_test" cuda)

set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(example PROPERTIES FIXTURES_REQUIRED installed FIXTURES_SETUP built)
set_tests_properties(core_on_cpu core_on_simulated_gpu PROPERTIES
  FIXTURES_REQUIRED built ENVIRONMENT "XQA_CACHE_DIR=${PROJECT_BINARY_DIR}/jit-cache")
