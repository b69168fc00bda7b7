# Where the kernels are is compiled into a library apart from the core, so that an installed tree may be moved.
function(xqa_add_paths default_toolchain_cpp cubin_dir source_dir nvrtc)
  add_library(xqa_paths STATIC "${default_toolchain_cpp}")
  set_target_properties(xqa_paths PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_features(xqa_paths PRIVATE cxx_std_17)
  target_include_directories(xqa_paths PRIVATE $<TARGET_PROPERTY:xqa::xqa,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(xqa_paths PRIVATE
    XQA_CUBIN_DIR="${cubin_dir}" XQA_SOURCE_DIR="${source_dir}" XQA_NVRTC="${nvrtc}")
endfunction()
