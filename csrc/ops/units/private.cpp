// torch's headers take longer to compile than any file of ours, so the files share two units.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "cpu/select.cpp"
#include "ops/autograd.cpp"
#include "ops/dispatch.cpp"
#include "ops/fused.cpp"
#include "ops/private_ops.cpp"
#include "ops/running_stats.cpp"
#include "ops/runtime.cpp"
#include "ops/stored_ops.cpp"
// NOLINTEND(bugprone-suspicious-include)
