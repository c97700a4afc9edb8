"""The kernels as `torch.library` operators, with their fakes and their gradients."""
