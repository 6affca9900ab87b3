// Calls warpnorm from a program with no Python: a forward pass, then a backward one.
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <warpnorm/warpnorm.h>

#include <cstdio>

static void print(const char* name, const at::Tensor& row) {
  std::printf("%s:", name);
  for (int64_t i = 0; i < row.numel(); ++i) std::printf(" %.3f", row[i].item<float>());
  std::printf("\n");
}

int main() {
  const at::Tensor x = at::tensor({2.f, 4.f, 4.f, 10.f});
  print("layer_norm", warpnorm::layer_norm(x, {4}));

  const at::Tensor weight = at::ones({4}).requires_grad_();
  warpnorm::rms_norm(x, {4}, weight).sum().backward();
  print("weight gradient", weight.grad());
}
