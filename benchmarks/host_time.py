"""Times the Python between a call and the driver, under a dry launch for an H100.

    python -m benchmarks.host_time

No kernel runs and the tensors are on the CPU, so the driver's and CUDA's allocator's time is left
out. Each figure is the least of many calls, which is what a shared machine disturbs least.
"""

import timeit

import torch
import triton
import triton.language as tl

import fastattn
from fastattn.testing import dry_launch

ROUNDS, CALLS = 100, 10  # the calls take turns by rounds, and each is timed alone


@triton.jit
def trivial(pointer: tl.tensor) -> None:
    tl.store(pointer, 0.0)


def main() -> None:
    dry_launch.install(90)
    torch.set_num_threads(1)
    inputs = [torch.zeros(2, 8, 50, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    frozen, scalar = [tensor.detach() for tensor in inputs], torch.zeros(1)
    padding = torch.zeros(2, 50, dtype=torch.bool)

    def training() -> None:
        output = fastattn.attention(*inputs, key_padding_mask=padding, dropout_p=0.1)
        torch.autograd.grad(output, inputs, frozen[0])

    # So narrow that the products, which do run here, take next to no time.
    layer = fastattn.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    stack = fastattn.nn.TransformerEncoder(layer, 6, unpad=True)
    x = torch.zeros(2, 8, 32, requires_grad=True)
    mask = {"src_key_padding_mask": torch.arange(8) >= torch.tensor([[8], [4]])}

    calls = {
        "a Triton kernel of one argument": lambda: trivial[(1,)](scalar),
        "attention, forward": lambda: fastattn.attention(*frozen, key_padding_mask=padding),
        "attention with dropout, forward and backward": training,
        "an encoder layer, forward and backward": lambda: layer(x, **mask).backward(x),
        "six unpadded layers, forward and backward": lambda: stack(x, **mask).backward(x),
    }
    print(f"torch {torch.__version__}, triton {triton.__version__}")
    with fastattn.use_backend("triton"):
        rounds = [
            [min(timeit.repeat(call, number=1, repeat=CALLS)) for call in calls.values()]
            for _ in range(ROUNDS)
        ]
    for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{name:<48}{min(times) * 1e6:8.1f} us")


if __name__ == "__main__":
    main()
