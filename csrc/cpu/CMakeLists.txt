add_library(xqa_cpu OBJECT
  append.cpp attention.cpp cpu_impl.cpp isa.cpp parallel.cpp rope.cpp schedule.cpp
  kernel/mask.cpp kernel/portable.cpp kernel/prefetch.cpp kernel/tile.cpp)
# Only the multiply-adds that the code names are fused, so rounding does not depend on what was inlined.
target_compile_options(xqa_cpu PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-strict-aliasing)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about the undefined vectors in its own AVX-512 headers.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -Wno-uninitialized
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vbmi)
  set(avx512_vnni ${avx512} -mavx512vnni)
  set(amx ${avx512_bf16})
  set(isas avx2 avx512 avx512_bf16 avx512_vnni)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { __asm__(\"tilerelease\"); }" XQA_ASSEMBLER_KNOWS_AMX)
  if(XQA_ASSEMBLER_KNOWS_AMX)
    list(APPEND isas amx)
    target_compile_definitions(xqa_cpu PRIVATE XQA_AMX_KERNELS)
  else()
    message(WARNING "This assembler is older than binutils 2.36, so xqa is built without its AMX path.")
  endif()
  foreach(isa ${isas})
    target_sources(xqa_cpu PRIVATE kernel/${isa}.cpp)
    set_source_files_properties(kernel/${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}}")
  endforeach()
  target_compile_definitions(xqa_cpu PRIVATE XQA_X86_KERNELS)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_sources(xqa_cpu PRIVATE kernel/neon.cpp kernel/neon_bf16.cpp kernel/neon_dot.cpp)
  set_source_files_properties(kernel/neon_dot.cpp PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+dotprod)
  set_source_files_properties(kernel/neon_bf16.cpp PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+bf16+i8mm)
  # Scheduled before its registers are chosen, an unrolled product spills its sums.
  target_compile_options(xqa_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_compile_definitions(xqa_cpu PRIVATE XQA_ARM_KERNELS)
endif()
