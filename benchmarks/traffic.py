"""Compute against gradient traffic under DDP. It is arithmetic, and none of it is measured.

    python -m benchmarks.traffic

It assumes:

- H100 SXM GPUs at their published 989 dense bfloat16 TFLOP/s, eight to a machine. Each sends
  450 GB/s over NVLink, half of the 900 quoted for both ways, and 50 GB/s over its own network card.
- Sentences of 32 tokens without padding, and a vocabulary of 37,000. A token is one of the source
  and one of the target. Only matmuls count, and two thirds of them are in the backward pass.
- Float32 gradients, reduced by a ring within each machine. At 512 GPUs, each then reduces its
  eighth by a ring across 64 machines. The two times add, and latency is left out, so for the small
  layers' messages the result is a floor.

The balance is the number of tokens on each GPU at which the backward pass covers the traffic. It
hardly depends on the model, since both sides grow with its parameters. It halves with bfloat16
gradients or with matmuls at half of their ceiling, and doubles with links at half of theirs.

The tied embedding's gradient is the last to be complete, so its share of the traffic never overlaps
compute. FSDP with bfloat16 parameters and float32 reduction moves as many bytes as DDP: two gathers
and one scatter make 8 a parameter.
"""

import torch
from torch.utils.flop_counter import FlopCounterMode

from fastattn.models import Seq2SeqTransformer, Seq2SeqTransformerConfig

FLOP_S, NVLINK_BYTES_S, NETWORK_BYTES_S = 989e12, 450e9, 50e9
MACHINE_GPUS, LENGTH, VOCABULARY = 8, 32, 37_000


def ring_seconds(size: float, ranks: int, bytes_s: float) -> float:
    return 2 * (ranks - 1) / ranks * size / bytes_s


def report(name: str) -> None:
    config = getattr(Seq2SeqTransformerConfig, name)(VOCABULARY)
    with torch.device("meta"):
        model, tokens = Seq2SeqTransformer(config), torch.ones(1, LENGTH, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, tokens).backward()
    parameters, flops = sum(p.numel() for p in model.parameters()), counter.get_total_flops()
    print(
        f"{name}: {parameters / 1e6:.1f} million parameters, "
        f"{model.embedding.weight.numel() / parameters:.0%} in the embedding, "
        f"{flops / LENGTH / 1e6:,.0f} MFLOP a token"
    )
    size, backward = 4 * parameters, 2 / 3 * flops / LENGTH / FLOP_S
    for machines in (1, 64):
        seconds = ring_seconds(size, MACHINE_GPUS, NVLINK_BYTES_S)
        seconds += ring_seconds(size / MACHINE_GPUS, machines, NETWORK_BYTES_S)
        print(
            f"  {machines * MACHINE_GPUS} GPUs: {seconds * 1e3:.2f} ms of traffic, "
            f"balance at {round(seconds / backward, -2):,.0f} tokens a GPU"
        )


def main() -> None:
    for name in ("base", "big"):
        report(name)


if __name__ == "__main__":
    main()
