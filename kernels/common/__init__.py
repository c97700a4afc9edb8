"""What several kernels share: launching, strides, dropout, activations and matmul tiles."""
