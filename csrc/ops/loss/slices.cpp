// For each slice of rows: the logits, their loss, their gradient in their own place, and from that
// the slice's share of each gradient of the head. These are the matrix products of an unfused step.
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "core/loss.h"
#include "ops/allocation.h"
#include "ops/loss/loss.h"

namespace warpnorm::ops::loss {
namespace {

// Rows are cut into this many slices if they can be. It is also how many may be added up in a half
// type: that leaves 1.6 times the error of a single rounding.
constexpr int64_t kSlices = 4;
// A slice has at most this many logits, or else this many rows, which repay reading the weight.
constexpr int64_t kSliceLogits = int64_t{1} << 26, kAmpleRows = 512;
// Nor does it have fewer rows than this, unless they would outweigh a quarter of the weight.
constexpr int64_t kFewRows = 128;
// An fp32 sum for a half weight takes 6 bytes an element, with its rounded copy. A quarter of the
// logits takes less, up to this many rows for each feature.
constexpr int64_t kRowsForWideSum = 12;
// The elements of a product in a half type that wait at once to be added to an fp32 sum.
constexpr int64_t kBlockElements = int64_t{1} << 23;

struct Slicing {
  int64_t rows = 1;       // Of a slice.
  bool wide_sum = false;  // Whether a half weight's gradient is summed in fp32.
};

Slicing slicing_of(int64_t rows, const Tensor& weight, bool sums_weight) {
  const int64_t classes = std::max<int64_t>(weight.size(0), 1), features = weight.size(1);
  const int64_t share =
      std::max({ceil_div(rows, kSlices), std::min(kFewRows, features / 4), int64_t{1}});
  const int64_t most = std::max(kAmpleRows, kSliceLogits / classes);
  const bool narrow = sums_weight && is_half(weight.scalar_type());
  const bool wide_sum = narrow && rows > kRowsForWideSum * features;
  const int64_t slices = ceil_div(rows, narrow && !wide_sum ? share : std::min(share, most));
  return {rows == 0 ? 1 : ceil_div(rows, slices), wide_sum};
}

// sum += grad_logits' @ input, or just = for the first slice.
void add_product(const Tensor& sum, const Tensor& grad_logits, const Tensor& input, bool first) {
  if (sum.scalar_type() == input.scalar_type()) {
    sum.addmm_(grad_logits.t(), input, /*beta=*/first ? 0 : 1);
    return;
  }
  const int64_t classes = sum.size(0);
  const int64_t block = ceil_div(kBlockElements, std::max<int64_t>(sum.size(1), 1));
  for (int64_t begin = 0; begin < classes; begin += block) {
    const int64_t length = std::min(block, classes - begin);
    const Tensor product = grad_logits.narrow(1, begin, length).t().mm(input);
    const Tensor part = sum.narrow(0, begin, length);
    first ? part.copy_(product) : part.add_(product);
  }
}

// Each row's loss, before any factor, and the gradients.
std::pair<Tensor, HeadGradients> of_all_rows(const Loss& loss, const Head& head,
                                             HeadWanted wanted) {
  const int64_t rows = head.input.size(0), classes = head.weight.size(0);
  const ScalarType wide = accumulator_type(head.dtype);
  const Slicing slicing = slicing_of(rows, head.weight, wanted[1]);
  const Tensor weight = head.weight.to(head.dtype);
  const Tensor bias = head.bias.defined() ? head.bias.to(head.dtype) : Tensor();

  const Tensor losses = allocate(head.input, {rows}, wide);
  Tensor grad_input, grad_weight, grad_bias;
  if (wanted[0]) grad_input = allocate(head.input, head.input.sym_sizes(), head.dtype);
  if (wanted[1]) {
    grad_weight = allocate_like(head.weight, slicing.wide_sum ? wide : head.weight.scalar_type());
    if (rows == 0) grad_weight.zero_();
  }
  if (wanted[2]) grad_bias = allocate(head.input, {classes}, wide).zero_();

  const Tensor room = allocate(head.input, {slicing.rows, classes}, head.dtype);
  const Tensor all_stats = allocate(head.input, {slicing.rows, kLossStats}, wide);
  for (int64_t begin = 0; begin < rows; begin += slicing.rows) {
    const int64_t length = std::min(slicing.rows, rows - begin);
    const auto slice = [&](const Tensor& tensor) {
      return tensor.defined() && tensor.dim() > 0 ? tensor.narrow(0, begin, length) : tensor;
    };
    Loss part = loss;
    part.target = slice(loss.target);
    part.factor = slice(loss.factor);
    const Tensor input = slice(head.input).to(head.dtype), stats = all_stats.narrow(0, 0, length);
    Tensor logits = room.narrow(0, 0, length);
    bias.defined() ? at::addmm_out(logits, bias, input, weight.t())
                   : at::mm_out(logits, input, weight.t());
    launch_forward(part, logits, slice(losses), stats);
    if (wanted == HeadWanted{}) continue;

    launch_backward(part, logits, stats, logits);
    if (Tensor out = slice(grad_input); wanted[0]) at::mm_out(out, logits, weight);
    if (wanted[1]) add_product(grad_weight, logits, input, begin == 0);
    if (wanted[2]) grad_bias.add_(logits.sum(0));
  }
  return {losses, {grad_input, grad_weight, grad_bias}};
}

// The same without the rows that are ignored. On a GPU, counting them would wait for the device.
std::pair<Tensor, HeadGradients> of_counted_rows(Loss loss, Head head, HeadWanted wanted) {
  const int64_t rows = head.input.size(0);
  const Tensor kept = (loss.target != loss.ignore_index).nonzero().squeeze(1);
  if (kept.numel() == rows) return of_all_rows(loss, head, wanted);
  for (Tensor* each : {&head.input, &loss.target, &loss.factor}) {
    if (each->defined() && each->dim() > 0) *each = each->index_select(0, kept);
  }
  auto found = of_all_rows(loss, head, wanted);
  for (Tensor* each : {&found.first, &found.second[0]}) {
    if (!each->defined()) continue;
    at::DimVector shape(each->sizes());
    shape[0] = rows;
    *each = each->new_zeros(shape).index_copy_(0, kept, *each);
  }
  return found;
}

}  // namespace

std::pair<Tensor, HeadGradients> in_slices(const Loss& loss, const Head& head, HeadWanted wanted) {
  check(loss, head);
  const auto& [input, weight, bias, dtype] = head;
  wanted[2] &= bias.defined();
  if (input.is_meta()) {
    return {allocate_result(loss, input),
            {wanted[0] ? allocate(input, input.sym_sizes(), input.scalar_type()) : Tensor(),
             wanted[1] ? allocate_like(weight, weight.scalar_type()) : Tensor(),
             wanted[2] ? allocate(input, bias.sym_sizes(), bias.scalar_type()) : Tensor()}};
  }
  check_range(loss, weight.size(0));
  const c10::impl::ExcludeDispatchKeyGuard as_cast(c10::autocast_dispatch_keyset);
  auto [losses, gradients] =
      input.is_cpu() ? of_counted_rows(loss, head, wanted) : of_all_rows(loss, head, wanted);
  for (int i = 0; const Tensor& operand : {input, weight, bias}) {
    if (wanted[i]) gradients[i] = gradients[i].to(operand.scalar_type());
    ++i;
  }
  return {reduced(loss, losses), gradients};
}

}  // namespace warpnorm::ops::loss
