#include "cpu/rope.h"

namespace xqa::detail::cpu {

Rotation::Rotation(const Problem& problem, const Kernels& kernels, const Request& request, int query)
    : interleaved_(problem.rope.interleaved) {
  const Rope& rope = problem.rope;
  if (rope.pairs == 0) return;
  const Int64 position = ropeRowOf(problem, request, query);
  if (position < 0 || position >= rope.positions) return;
  pairs_ = rope.pairs;
  kernels.readRow(rope.cos.address(position, 0), rope.cos.stride, rope.cos.type, pairs_, cos_);
  kernels.readRow(rope.sin.address(position, 0), rope.sin.stride, rope.sin.type, pairs_, sin_);
}

void Rotation::apply(float* channels) const {
  const auto turn = [this](int pair, float& x, float& y) {
    const float turnedX = x * cos_[pair] - y * sin_[pair];
    y = y * cos_[pair] + x * sin_[pair];
    x = turnedX;
  };
  const int pairs = pairs_;
  if (interleaved_) {
    for (int pair = 0; pair < pairs; ++pair) turn(pair, channels[2 * pair], channels[2 * pair + 1]);
  } else {
    for (int pair = 0; pair < pairs; ++pair) turn(pair, channels[pair], channels[pairs + pair]);
  }
}

}  // namespace xqa::detail::cpu
