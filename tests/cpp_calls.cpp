// For test_cpp.py: the fused C++ functions, called with their options, against their parts.
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>
#include <warpnorm/warpnorm.h>

#include <string>

// Returns the names of the functions that gave something else.
extern "C" const char* mismatches() {
  namespace wn = warpnorm;
  static std::string names;
  const auto expect = [](const char* name, const at::Tensor& got, const at::Tensor& want,
                         double tolerance = 1e-4) {
    if (!got.to(at::kFloat).allclose(want, tolerance, tolerance)) names += std::string(name) + " ";
  };
  const at::Tensor x = at::randn({3, 8, 8}), y = at::randn({3, 8, 8}), z = at::randn({3, 1, 8});
  const at::Tensor weight = at::randn({8}), bias = at::randn({8});
  const double eps = 0.5;
  const auto layer = [&](const at::Tensor& t) { return wn::layer_norm(t, {8}, weight, bias, eps); };
  const auto rms = [&](const at::Tensor& t) { return wn::rms_norm(t, {8}, weight, eps); };

  expect("add_layer_norm",
         std::get<0>(wn::add_layer_norm(x, y, {8}, weight, bias, eps, 0, {}, /*dropout=*/1)),
         layer(y));
  expect("add_rms_norm", std::get<0>(wn::add_rms_norm(x, std::nullopt, {8}, weight, eps)), rms(x));
  expect("add_rms_norm", std::get<0>(wn::add_rms_norm(x, y, {8}, weight, eps, 0, false, {}, 0, z)),
         rms(x * z + y));
  expect("add_modulated_layer_norm",
         std::get<0>(wn::add_modulated_layer_norm(x, y, z, x, weight, bias, eps, bias)),
         layer(x * bias + y) * (1 + z) + x);
  expect("add_modulated_rms_norm", std::get<0>(wn::add_modulated_rms_norm(x, y, z, x, weight, eps)),
         rms(x + y) * (1 + z) + x);
  expect("gated_rms_norm", wn::gated_rms_norm(x, y, {8}, weight, eps, "sigmoid", true, 2),
         wn::rms_norm((x * y.sigmoid()).view({-1, 4}), {4}, {}, eps).view_as(x) * weight);
  expect("modulated_layer_norm", wn::modulated_layer_norm(x, z, y, weight, bias, eps),
         layer(x) * (1 + z) + y);
  expect("modulated_rms_norm", wn::modulated_rms_norm(x, y, z, weight, eps), rms(x) * (1 + y) + z);
  expect("channels_first_layer_norm", wn::channels_first_layer_norm(x, weight, bias, eps),
         layer(x.mT()).mT());
  expect("channels_first_rms_norm", wn::channels_first_rms_norm(x, weight, eps), rms(x.mT()).mT());
  expect("channels_first_rms_norm", wn::channels_first_rms_norm(x, {}, 100, true), x / 10);
  expect("batch_norm", wn::batch_norm(x, {}, {}, weight, bias, true, 0, eps, "relu", y),
         (wn::batch_norm(x, {}, {}, weight, bias, true, 0, eps) + y).relu());
  expect("gated_activation", wn::gated_activation(x, {}, "sigmoid", 0.5, 2, true),
         x.slice(2, 0, 8, 2).clamp_max(0.5).sigmoid() * (x.slice(2, 1, 8, 2).clamp(-0.5, 0.5) + 2));

  const at::Tensor none = 0 * weight, all = none + 1;
  expect("rotary", wn::rotary(x, none, all, /*interleaved=*/true).slice(2, 1, 8, 2),
         x.slice(2, 0, 8, 2));
  expect("rotary_rms_norm", wn::rotary_rms_norm(x, y, z, weight - 1, eps, false, 1),
         wn::rotary(rms(x), y, z));

  expect("relu6", wn::relu6(5 * x), (5 * x).clamp(0, 6));
  expect("hardswish", wn::hardswish(3 * x), x * (3 * x + 3).clamp(0, 6) / 2);

  const at::Tensor target = z.argmax(2).squeeze(1),
                   logits = y[0].slice(0, 0, 3).mm(x[0].t()) + bias;
  const at::Tensor log_p = ((logits * 0.5 / 3).tanh() * 3).log_softmax(1);
  const at::Tensor losses =
      -0.75 * log_p.gather(1, target.unsqueeze(1)).squeeze(1) - log_p.mean(1) / 4;
  expect("cross_entropy", wn::cross_entropy(logits, target, -1, "none", 0.25, 0.5, 3), losses);
  expect("linear_cross_entropy",
         wn::linear_cross_entropy(y[0].slice(0, 0, 3), x[0], target, bias, -1, "sum", 0.25, 0.5, 3),
         losses.sum());

  const auto quantized = wn::quantized_rms_norm(x, {8}, weight - 1, eps, y, 1, at::kChar);
  expect("quantized_rms_norm", quantized.at(0) * quantized.at(1), rms(x + y), 0.03);
  expect("quantized_rms_norm", quantized.at(2), x + y);
  return names.c_str();
}
