foreach(program core_test fuzz)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE xqa::xqa ${CMAKE_DL_LIBS})
endforeach()

add_test(NAME core_on_cpu COMMAND core_test cpu)
add_test(NAME core_on_simulated_gpu COMMAND "${PROJECT_SOURCE_DIR}/tests/ptxsim/run" $<TARGET_FILE:core_test> cuda)
set_tests_properties(core_on_simulated_gpu PROPERTIES ENVIRONMENT "XQA_CACHE_DIR=${PROJECT_BINARY_DIR}/jit-cache")
add_test(NAME fuzz COMMAND fuzz 0 4000)
