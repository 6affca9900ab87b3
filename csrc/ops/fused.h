// The path of a Call: run, then the dispatcher, record_forward, the dispatcher again, and forward.
#pragma once

#include "ops/call.h"

namespace warpnorm::ops {

// For a public op. It takes the plain definition where no kernel can serve.
Results run(const Call& call);

// Through the dispatcher, to the private op that serves the call.
Results dispatch_forward(const Call& call, bool keep_stats);
Gradients dispatch_backward(const Call& call, const Tensor& stats, Wanted wanted);

// The private ops' autograd kernel.
Results record_forward(const Call& call, bool keep_stats);

// Their kernels on every device: they check, allocate, and launch unless the device is meta.
Results forward(const Call& call, bool keep_stats);
// The gradient of the operand that shares the input's is absent, unless its type differs.
Gradients backward(const Call& call, const Tensor& stats, Wanted wanted);

}  // namespace warpnorm::ops
