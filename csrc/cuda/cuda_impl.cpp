#include "cuda/cuda_impl.h"

#include "xqa/errors.h"
#include "xqa/toolchain.h"

namespace xqa {

void setToolchain(Toolchain) {}

namespace detail {
namespace {

constexpr const char* kReason = "this build has no CUDA launcher";

class CudaImpl final : public DecoderXQAImpl {
  Verdict judge(const Call&) override { return {false, "", kReason}; }
  void load(const Call&) override { throw UnsupportedError(kReason); }
  void execute(const Call&, Stream) override { throw UnsupportedError(kReason); }
};

}  // namespace

std::unique_ptr<DecoderXQAImpl> createPrecompiledImpl(Device) { return std::make_unique<CudaImpl>(); }
std::unique_ptr<DecoderXQAImpl> createJitImpl(Device) { return std::make_unique<CudaImpl>(); }

}  // namespace detail
}  // namespace xqa
