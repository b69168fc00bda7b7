#pragma once

#include "cpu/kernel.h"

namespace xqa::detail::cpu {

// The rotation of one new token's heads.
class Rotation {
 public:
  // Does nothing without RoPE, or for a padded request's query that has no token.
  Rotation(const Problem& problem, const Kernels& kernels, const Request& request, int query);

  void apply(float* channels) const;

 private:
  int pairs_ = 0;
  bool interleaved_;
  float cos_[kMaxHeadDim / 2], sin_[kMaxHeadDim / 2];
};

}  // namespace xqa::detail::cpu
