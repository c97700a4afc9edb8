"""What the encoder-decoder models share: the embedding, the loss and `generate`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastattn.backend import note
from fastattn.blocks.packing import HostLengths, Packing, check_lengths, pack, unpack
from fastattn.blocks.sharded import check_not_split, is_sharded, while_gathered, whole_copy
from fastattn.checks.arguments import check_choice, check_flag, check_number, check_probability
from fastattn.checks.layers import check_positive
from fastattn.checks.models import check_tokens, check_vocabulary, non_finite_logits
from fastattn.checks.sizes import MOST_TOKENS, check_fits, check_matrices
from fastattn.checks.values import require
from fastattn.functional.cross_entropy import linear_cross_entropy
from fastattn.models import replay
from fastattn.models.config import Seq2SeqConfig
from fastattn.models.evaluation import evaluating
from fastattn.models.kept import KeepsGraph, keep, key_of, take
from fastattn.models.pretrained import Pretrained
from fastattn.models.replicas import check_not_bypassing_ddp, watch_for_wrappers
from fastattn.models.search import BeamSearch, Decoding, Generation, Sampler, Search, SingleSearch
from fastattn.nn.decoding.cache import KeyValueCache
from fastattn.nn.tracing import traced_forward

STEPS_BETWEEN_SYNCS = 4  # checking whether every sentence has ended takes a host sync
FIRST_CAPACITY = 32  # the tokens that a search has room for, until it doubles that
FIRST_REPLAYED_CAPACITY = 256  # more, as each doubling costs a CUDA graph a new capture


class Seq2Seq(KeepsGraph, Pretrained):
    """Sentences are (batch, length) token ids, padded on the right with `config.pad_id`.

    A target ends with `eos_id` and has no `bos_id`: the model shifts it. One matrix embeds the
    source, embeds the target and projects the output.
    """

    _slow_forward = traced_forward

    def __init__(self, config: Seq2SeqConfig, width: int) -> None:
        super().__init__()
        check_matrices(None, None, d_model=width, vocab_size=config.vocab_size)
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, width)
        self.dropout = nn.Dropout(config.dropout)
        self._reset_embedding()
        watch_for_wrappers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_for_wrappers()

    def reset_parameters(self) -> None:
        """Draw every weight afresh, as for a model from the meta device after `to_empty`."""
        for module in reversed(list(self.modules())[1:]):  # a parent overrules its children
            for method in ("reset_parameters", "_reset_parameters"):
                if hasattr(module, method):
                    getattr(module, method)()
        self._reset_embedding()

    def _reset_embedding(self) -> None:
        # Unit variance both ways: in the logits, and in embeddings scaled by the root of the width.
        nn.init.normal_(self.embedding.weight, std=self.embedding.embedding_dim**-0.5)

    def forward(
        self,
        source: Tensor,
        target: Tensor,
        *,
        label_smoothing: float | None = None,
        reduction: str = "mean",
        source_lengths: HostLengths | None = None,
        target_lengths: HostLengths | None = None,
        return_logits: bool = False,
    ) -> Tensor:
        """`loss`, or with `return_logits` the `logits`: the one call that wrappers see."""
        check_not_bypassing_ddp(self)
        smoothing = self.config.label_smoothing if label_smoothing is None else label_smoothing
        check_probability("label_smoothing", smoothing)
        check_flag("return_logits", return_logits)
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        inputs = self._decoder_inputs(source, target)
        if return_logits:
            states = self._states(source, inputs)
            return while_gathered(self.embedding, lambda: self._project(states))
        check_lengths("source_lengths", source_lengths, "source", source)
        check_lengths("target_lengths", target_lengths, "target", target)
        states, scored = self._scored_states(source, inputs, target, source_lengths, target_lengths)
        if scored is not None:
            states, target = pack(states, scored), pack(target, scored, self.config.pad_id)

        def fused_loss() -> Tensor:
            return linear_cross_entropy(
                states, self.embedding.weight, target, label_smoothing=smoothing,
                ignore_index=self.config.pad_id, reduction=reduction,
            )  # fmt: skip

        loss = while_gathered(self.embedding, fused_loss)
        if scored is not None and reduction == "none":
            return unpack(loss, scored)
        # It may be a view, and `loss /= n` on a view would lose FSDP's hook for the backward pass.
        return loss.clone() if is_sharded(self) else loss

    def loss(
        self,
        source: Tensor,
        target: Tensor,
        *,
        label_smoothing: float | None = None,
        reduction: str = "mean",
        source_lengths: HostLengths | None = None,
        target_lengths: HostLengths | None = None,
    ) -> Tensor:
        """The cross-entropy of the target's real tokens, by `linear_cross_entropy`.

        `label_smoothing` defaults to the config's. `reduction` is "mean", "sum", or "none" for a
        loss shaped as `target`, with zeros for padding. A model that unpads takes a host sync for
        each side's lengths, unless it has a `token_budget`, or is given `source_lengths` and
        `target_lengths` as lists or CPU tensors, with `eos_id` counted.
        """
        return self(
            source, target, label_smoothing=label_smoothing, reduction=reduction,
            source_lengths=source_lengths, target_lengths=target_lengths,
        )  # fmt: skip

    def logits(self, source: Tensor, target: Tensor) -> Tensor:
        """(batch, length, vocabulary). Position `t` predicts `target[:, t]` from its past."""
        return self(source, target, return_logits=True)

    @torch.no_grad()
    def generate(
        self,
        source: Tensor,
        *,
        max_length: int | None = None,
        beams: int = 1,
        length_penalty: float = 0.6,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: torch.Generator | None = None,
        need_alignments: bool = False,
        cuda_graph: bool = True,
    ) -> Generation:
        """Decode each sentence, without dropout: greedily, by sampling, or by beam search.

        Under FSDP every rank calls this. It gathers the weights once, and each decodes on its own.

        In beam search a hypothesis may end when its `eos_id` is among that step's `beams` best
        candidates, and the search stops when no unfinished one could still win. A step has fixed
        shapes and no host sync. There is one between steps, to see whether the search is over (on a
        GPU, at every fourth step), and one at the end. Time and memory follow the steps taken: the
        buffers start with room for 32 tokens, or 256 under a CUDA graph, and double when full.

        A graph is captured at the second step, and again after each doubling, which empties torch's
        memory cache. With sampling, hooks or replaced modules, or if the capture fails, the steps
        run eagerly, and `explain()` says why. A decoder that `CachedDecoder` refuses decodes the
        whole target at each step, and gives no alignments.

        Several threads may generate from one model at once, and its mode stays as it is. A model
        with hooks, TorchScript, an overridden `train` or a method set on an instance is itself
        switched to eval mode, by one thread at a time, so don't train it meanwhile. Pass
        `cuda_graph=False` if another thread may call `torch.cuda.synchronize()` during a capture,
        which CUDA forbids, or before torch 2.13 if one may draw random numbers on that GPU.

        Args:
            source: (batch, length) ids.
            max_length: The most tokens of a result, its `eos_id` included. One that is cut there
                has no `eos_id`. Defaults to 50 more than `source` is wide.
            beams: More than 1 is beam search.
            length_penalty: Beam search divides a log-probability by `((5 + length) / 6)` to this
                power, from -10 to 10. More favours longer results, and so can take more steps.
            temperature, top_k, top_p: Any of them turns sampling on. The temperature then defaults
                to 1, and 0 is greedy. They apply in this order, and don't go with `beams`.
            generator: The source of sampling's random numbers, on the model's device.
            need_alignments: Also return each token's attention over the source.
            cuda_graph: On a GPU, greedy and beam search capture one step and replay it. The model
                keeps that graph for its next call, if that has the same shape and options.

        Returns:
            `(tokens, scores, alignments)`, also by those names. `tokens` is padded with `pad_id`.
            A score is a log-probability, over the length penalty in beam search. Alignments are
            (batch, length, source), or None.

        Raises:
            ValueError: The model gave a logit of NaN or infinity.
        """
        # Ranks end at different steps, so a collective inside a step would leave some waiting.
        model = whole_copy(self, "embedding.weight")
        model._check_tokens("source", source)
        max_length = source.shape[1] + 50 if max_length is None else max_length
        check_positive(max_length=max_length, beams=beams)
        if max_length > MOST_TOKENS:
            raise ValueError(f"max_length must be below 2**31, got {max_length}")
        # For each hypothesis: float32 log-probabilities before and after a sum, a state and a path.
        vocabulary, width = model.embedding.weight.shape
        each = 8 * vocabulary + 2 * width + 8 * min(max_length, FIRST_CAPACITY)
        size = source.shape[0] * beams * each
        check_fits("the search", size, source.device, beams=beams, batch=source.shape[0])
        check_flag("need_alignments", need_alignments)
        check_flag("cuda_graph", cuda_graph)
        check_number("length_penalty", length_penalty)
        if not abs(length_penalty) <= 10:  # or a length's penalty could overflow
            raise ValueError(f"length_penalty must be from -10 to 10, got {length_penalty}")
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        sampler = Sampler(temperature, top_k, top_p, generator)
        if generator is not None and generator.device.type != source.device.type:
            raise ValueError(
                f"generator is on {generator.device} but the model is on {source.device}: "
                f"make it with torch.Generator({source.device.type!r})"
            )
        if beams > 1 and temperature > 0:
            raise ValueError(
                f"beams={beams} searches, and temperature, top_k and top_p sample: pass one kind"
            )

        options = max_length, beams, length_penalty, bool(need_alignments)
        with evaluating(model) as model:
            replays = bool(cuda_graph) and model._replays(source.device, samples=temperature > 0)
            key = key_of(model, source, options) if replays else None
            kept = take(self, key)
            first = min(max_length, FIRST_REPLAYED_CAPACITY if replays else FIRST_CAPACITY)
            search = model._search(
                source, max_length=max_length, capacity=kept.capacity if kept else first,
                beams=beams, length_penalty=length_penalty, sampler=sampler,
                need_alignments=bool(need_alignments), cache=kept.cache if kept else None,
            )  # fmt: skip
            old = kept.graph if kept and kept.move_in(search) else None
            graph = _run(search, source.device, replays, old)
            if graph is not old:  # an RNN's first step may have moved its weights, for cuDNN
                key = key_of(model, source, options)
        if (result := search.result()) is None:
            raise non_finite_logits(model)
        if graph is not None and key is not None:  # only now, as another thread may take it at once
            keep(self, key, graph, search)
        return result

    def _replays(self, device: torch.device, samples: bool) -> bool:
        if not replay.can_capture(device):
            return False
        if reason := replay.why_not_replayed(self, samples):
            note("generate", "reference", f"the steps run without a CUDA graph: {reason}")
        return reason is None

    def _search(
        self, source: Tensor, *, capacity: int, beams: int, length_penalty: float, sampler: Sampler,
        cache: KeyValueCache | None = None, **options: Any,
    ) -> Search:  # fmt: skip
        """The other `options` are those of `Search`."""
        if cache is None:
            decoding = self._decoding(source, capacity, beams)
        else:
            decoding = self._decoding_in(cache, source)
        dtype = torch.promote_types(self.embedding.weight.dtype, torch.float32)
        options |= {"capacity": capacity, "beams": beams, "dtype": dtype}
        if beams == 1:
            return SingleSearch(decoding, self.config, source, sampler=sampler, **options)
        return BeamSearch(decoding, self.config, source, length_penalty=length_penalty, **options)

    def _check_tokens(self, name: str, tokens: Tensor) -> None:
        weight = self.embedding.weight
        if is_sharded(self.embedding):  # its shard may rest on another device
            weight = tokens
        else:
            check_not_split("embedding.weight", weight)
        check_tokens(name, tokens, weight)
        check_vocabulary(name, tokens, self.embedding.weight.shape[0])

    def _decoder_inputs(self, source: Tensor, target: Tensor) -> Tensor:
        self._check_tokens("source", source)
        self._check_tokens("target", target)
        if target.shape[0] != source.shape[0]:
            raise ValueError(
                f"target must have source's batch of {source.shape[0]}, got {target.shape[0]}"
            )
        padding = target == self.config.pad_id
        require(padding[:, :1] <= padding, "target must be padded on the right")
        return F.pad(target, (1, -1), value=self.config.bos_id)

    def _project(self, states: Tensor) -> Tensor:
        return F.linear(states, self.embedding.weight)

    def _states(self, source: Tensor, inputs: Tensor) -> Tensor:
        """The decoder's (batch, length, width) output, given all of its inputs."""
        raise NotImplementedError

    def _scored_states(
        self, source: Tensor, inputs: Tensor, target: Tensor, *lengths: HostLengths | None
    ) -> tuple[Tensor, Packing | None]:
        """`_states` for the loss, and which of them it has to look at, if not all."""
        return self._states(source, inputs), None

    def _decoding(self, source: Tensor, capacity: int, beams: int) -> Decoding:
        """Encode `source`, and return the state before the first target token."""
        raise NotImplementedError

    def _decoding_in(self, cache: KeyValueCache, source: Tensor) -> Decoding:
        """The same, in the cache of an earlier decoding of this shape."""
        raise NotImplementedError


def _run(
    search: Search, device: torch.device, replays: bool, graph: torch.cuda.CUDAGraph | None
) -> torch.cuda.CUDAGraph | None:
    """Take steps until the search is over, or has reached its `max_length`.

    `graph` is that of its step, if there is one yet. So is the result, at its last capacity.
    """
    interval, taken = 1 if device.type == "cpu" else STEPS_BETWEEN_SYNCS, 0
    while True:
        replayed = replay.ReplayedStep(search.step, device, graph)
        step = replayed if replays else search.step
        while taken < search.capacity:
            step()
            taken += 1
            if taken == search.max_length or (taken % interval == 0 and search.is_over()):
                return replayed.graph
        search.grow()
        graph = None
