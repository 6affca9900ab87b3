"""Each op's one home in Python. `warpnorm.functional` exports the functions.

declaring   `@op`, which makes the public function of a definition in stock torch functions
record      what the rewriter and `recompute` know of an op
stock       what the stock definitions share
kinds       the kinds of activation

Each other file holds the ops that the file of its name in csrc/ops/public declares.
"""
