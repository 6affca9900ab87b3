// The private ops, which compilers and DTensor see: a Call, spelt as a schema.
//
// Stored programs hold calls of `_fused`. So a step keeps its name, and its operands and options
// their places.
#include <ATen/record_function.h>

#include "ops/dispatch.h"
#include "ops/fused.h"

namespace warpnorm::ops {
namespace {

using Forward = Results(const Call&, bool);
using Maybe = const OptionalTensor&;
using OptionalGradients = decltype(std::tuple_cat(std::array<OptionalTensor, kGradients>()));

int parse_step(Name name) {
  const int place = place_of(name);
  TORCH_CHECK(place < std::ssize(kDeclarations), "warpnorm: unknown step '", name, "'");
  return place;
}

template <Forward Run>
Triple fused(Name step, const Tensor& input, Maybe a, Maybe b, Maybe c, Maybe d, Maybe e, Name form,
             c10::SymInt size, Name activation, double eps, at::ArrayRef<double> options,
             ScalarType dtype, bool keep_stats, Maybe f) {
  const Call call =
      parse_call(step, {input, value(a), value(b), value(c), value(d), value(e), value(f)}, form,
                 std::move(size), activation, eps, options, dtype);
  return as_triple(Run(call, keep_stats));
}

OptionalGradients fused_gradients(Name step, const Tensor& input, Maybe a, Maybe b, Maybe c,
                                  Maybe d, Maybe e, Maybe f, Maybe branch,
                                  const Tensor& grad_output, Maybe grad_summed, Maybe stats,
                                  Name form, c10::SymInt size, Name activation, double eps,
                                  at::ArrayRef<double> options, ScalarType dtype, Wanted wanted) {
  const Call call = parse_call(step,
                               {input, value(a), value(b), value(c), value(d), value(e), value(f),
                                value(branch), grad_output, value(grad_summed)},
                               form, std::move(size), activation, eps, options, dtype);
  return std::apply([](auto... each) { return OptionalGradients(optional(std::move(each))...); },
                    backward(call, value(stats), wanted));
}

// For DTensor's rules: the step's family, and each operand's name and extent, or "" if it has none.
std::tuple<std::string, std::vector<std::string>, std::vector<std::string>> declaration(Name step) {
  constexpr std::array kFamilies = {"rows", "channels_first", "channels", "pointwise", "rotary"};
  constexpr std::array kExtents = {"element", "sample", "column", "key", "angle"};
  const Declaration& declared = kDeclarations[parse_step(step)];
  std::vector<std::string> names, extents;
  for (const auto& slot : declared.operands) {
    names.emplace_back(slot.name ? slot.name : "");
    extents.emplace_back(slot.name ? kExtents.at(static_cast<size_t>(slot.extent)) : "");
  }
  return {kFamilies.at(static_cast<size_t>(declared.family)), names, extents};
}

}  // namespace

Call parse_call(Name step, std::initializer_list<std::reference_wrapper<const Tensor>> operands,
                Name form, c10::SymInt size, Name activation, double eps,
                at::ArrayRef<double> options, ScalarType dtype) {
  TORCH_CHECK(options.size() == kOptions, "warpnorm: expected ", kOptions, " options");
  const Activation kind = activation == formula::Identity::name
                              ? Activation::Identity
                              : parse_activation<PointwiseActivations>(activation);
  Call call{parse_step(step), {}, parse_form(form), std::move(size), kind, eps, {}, dtype};
  std::ranges::copy(options, call.options.begin());
  for (int slot = 0; const Tensor& operand : operands) {
    if (operand.defined()) call.operands[slot] = operand;
    ++slot;
  }
  TORCH_CHECK(call.size > 0 || (call.size == 0 && call.input().sym_numel() == 0),
              "warpnorm: size must be positive, but is ", call.size);
  return call;
}

Results dispatch_forward(const Call& call, bool keep_stats) {
  if (call.running) {  // The dispatcher would lose them, and has only a profiler to tell.
    RECORD_FUNCTION("warpnorm::_fused", c10::ArrayRef<const c10::IValue>{});
    return forward(call, keep_stats);
  }
  const auto maybe = [&](int slot) { return optional(call.operands[slot]); };
  auto [output, summed, stats] =
      handle<fused<forward>>("warpnorm::_fused")
          .call(call.declaration().name, call.input(), maybe(1), maybe(2), maybe(3), maybe(4),
                maybe(5), name_of(call.form), call.size, name_of(call.activation), call.eps,
                call.options, call.dtype, keep_stats, maybe(6));
  return {std::move(output), std::move(summed).value_or(Tensor()),
          std::move(stats).value_or(Tensor())};
}

Gradients dispatch_backward(const Call& call, const Tensor& stats, Wanted wanted) {
  const auto maybe = [&](int slot) { return optional(call.operands[slot]); };
  return std::apply(
      [](auto... each) { return Gradients{std::move(each).value_or(Tensor())...}; },
      handle<fused_gradients>("warpnorm::_fused_gradients")
          .call(call.declaration().name, call.input(), maybe(1), maybe(2), maybe(3), maybe(4),
                maybe(5), maybe(6), maybe(kBranch), call.operands[kGradOutput], maybe(kGradSummed),
                optional(stats), name_of(call.form), call.size, name_of(call.activation), call.eps,
                call.options, call.dtype, wanted));
}

TORCH_LIBRARY_FRAGMENT(warpnorm, library) {
  define_private<fused<forward>, fused<record_forward>>(
      library,
      "_fused(str step, Tensor input, Tensor? a, Tensor? b, Tensor? c, Tensor? d, Tensor? e, "
      "str form, SymInt size, str activation, float eps, float[] options, ScalarType dtype, "
      "bool keep_stats, Tensor? f=None) -> (Tensor, Tensor?, Tensor?)");
  define_private<fused_gradients>(
      library,
      "_fused_gradients(str step, Tensor input, Tensor? a, Tensor? b, Tensor? c, Tensor? d, "
      "Tensor? e, Tensor? f, Tensor? branch, Tensor grad_output, Tensor? grad_summed, "
      "Tensor? stats, str form, SymInt size, str activation, float eps, float[] options, "
      "ScalarType dtype, bool[7] wanted) "
      "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
  library.def("_declaration(str step) -> (str, str[], str[])", declaration);
}

}  // namespace warpnorm::ops
