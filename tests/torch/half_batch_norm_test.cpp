#include "reference.h"

namespace reference {
namespace {

// The sums of the backward pass are beyond float16's range here, though every value and every result is within it.
TEST(HalfBatchNorm, SumsInFloat32AsOneProcessDoes) {
  nn::BatchNorm1d model(nn::BatchNorm1dOptions(2).affine(false));
  nn::BatchNorm1d expected(nn::BatchNorm1dOptions(2).affine(false));
  const auto optimizer = covey::torch::distribute(group(), *model, covey::SGD{}, {.sync_batch_norm = true});
  torch::manual_seed(0);
  const Tensor inputs = torch::randn({4096L * size(), 2}).to(torch::kHalf).requires_grad_();
  const Tensor slopes = (100 + torch::randn_like(inputs)).detach();
  const auto own = [](const Tensor& all) { return all.chunk(size())[rank()]; };
  const Tensor share = own(inputs).detach().requires_grad_();
  const Tensor output = model(share);
  output.backward(own(slopes));
  expected(inputs).backward(slopes);
  EXPECT_EQ(output.scalar_type(), torch::kHalf);
  EXPECT_TRUE(share.grad().allclose(own(inputs.grad()), 0.01, 0.01));
}

}  // namespace
}  // namespace reference
