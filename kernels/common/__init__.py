"""What several kernels share: launching, strides, dropout, activations and matmul tiles.

These habits avoid faults that only show on a GPU:

- Choose tiles from a static table, since autotuning retunes for each shape. Ask `tuning.setting`
  for a row that a user's GPU may measure.
- Keep lengths out of compile keys: see `views`.
- Make offsets 64-bit, and put counts that can pass 65,535 on grid axis 0.
- Give every masked load an `other`, and every dot the precision from `device.dot_precision`. Where
  one matmul feeds another, use `dot`, which makes up for TF32's truncation.
- Clamp before dividing, as `//` truncates negative numbers.
- Use no atomics, and never load what the same kernel stored.
- Compute a transposed matmul directly, instead of transposing one's result into another.
- Keep `tl.join` and byte loads out of what feeds a dot. Triton then lays the dot out for narrower
  operands, which costs shuffles, and with both it miscompiles a dot that is 16 deep.
- Under Triton 3.6, a jit function can take a named tuple that holds None or constants, but can't
  return one, compare one with None, or loop over a tuple of those that hold None.

A launcher is also traced by plans. So it decides by shapes and strides alone, and puts torch code
that a trace can't follow in a `@one_step` function.
"""
