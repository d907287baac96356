"""The arithmetic.

A kernel is launched for a whole bucket of rows, and reads how many there really are from the pass's inputs. So no
launch depends on the batch, and one recording serves every pass of its bucket.

A row's bits never depend on the other rows. Each sum has an order that is fixed by the model's shape, or in attention
by absolute position. Nothing is atomic or tuned at run time, and the compiler may not fuse a multiply with an add.

An argument may be a tuple, but a tuple inside another may hold only tensors: Triton 3.6 loses the constants there.
"""
