#include "cuda/device_indices.h"

#include <list>
#include <vector>

#include "cuda/driver.h"
#include "xqa/errors.h"

namespace xqa::detail {

void checkDeviceIndices(const Call& call, Stream stream) {
  auto capture = cu::CaptureStatus::kNone;
  driver().getCaptureStatus(stream, &capture);
  if (capture != cu::CaptureStatus::kNone) {
    throw ArgumentError("check=True waits for the GPU, which is not allowed while a CUDA graph is captured");
  }

  std::list<std::vector<char>> copies;
  const auto moveToHost = [&](const TensorView& tensor, const char*& data) {
    if (data == nullptr || !tensor) return;
    const MemoryRange range = rangeOf(tensor);
    if (range.bytes == 0) return;
    char* copy = copies.emplace_back(range.bytes).data();
    driver().copyToHostAsync(copy, reinterpret_cast<cu::DevicePointer>(range.begin), range.bytes, stream);
    driver().synchronize(stream);
    data = copy + (data - static_cast<const char*>(range.begin));
  };

  Problem problem = call.problem;
  moveToHost(call.params.seqLens, problem.seqLens.data);
  moveToHost(call.params.seqStarts, problem.seqStarts.data);
  moveToHost(call.params.cuSeqlensQ, problem.cuSeqlensQ.data);
  moveToHost(call.params.slots, problem.slots.data);
  moveToHost(call.params.draftMask, problem.draftMask.data);
  moveToHost(call.params.tokenIndices, problem.tokenLists.data);
  moveToHost(call.params.ropePositions, problem.ropePositions.data);
  moveToHost(call.table, problem.cache.table.data);
  checkIndices(problem);
}

}  // namespace xqa::detail
