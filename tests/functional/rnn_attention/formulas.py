"""The papers' formulas as loops over sentences and queries. They share no code with the library."""

import math

import torch

from tests.helpers import DEVICE, randn


def attend(query, key, value, score, half_window=None, position=None, gaussian=False):
    """One query against one unpadded sentence: its context and its weights."""
    start, end = 0, len(key)
    if half_window is not None:
        middle = math.floor(position.item() if gaussian else position)
        start = min(max(middle - half_window, 0), end)
        end = max(min(middle + half_window + 1, end), start)
    weights = score(query, key[start:end]).softmax(0)
    if gaussian:
        distance = torch.arange(start, end, device=key.device) - position
        weights = weights * torch.exp(-(distance**2) / (2 * (half_window / 2) ** 2))
        weights = weights.to(value.dtype)
    return weights @ value[start:end], torch.nn.functional.pad(weights, (start, len(key) - end))


def over_batch(query, key, value, padding, attend_one):
    """Stack `attend_one(sentence, t, key, value)`, each sentence without its padding."""
    contexts, weights = [], []
    for b in range(len(query)):
        kept = torch.arange(key.shape[1], device=key.device)
        kept = kept if padding is None else kept[~padding[b]]
        rows = [attend_one(b, t, key[b, kept], value[b, kept]) for t in range(query.shape[1])]
        context, weight = (torch.stack(part) for part in zip(*rows, strict=True))
        contexts.append(context)
        weights.append(weight.new_zeros(len(weight), key.shape[1]).index_copy(1, kept, weight))
    return torch.stack(contexts), torch.stack(weights)


def scorer(score_weight):
    if score_weight is None:
        return lambda query, keys: keys @ query
    return lambda query, keys: torch.tanh(query + keys) @ score_weight.to(keys.dtype)


def additive(query, key, value, score_weight, key_padding_mask=None, need_weights=False):
    def one(b, t, keys, values):
        return attend(query[b, t], keys, values, scorer(score_weight))

    results = over_batch(query, key, value, key_padding_mask, one)
    return results if need_weights else results[0]


def local(query, key, value, score_weight=None, *, half_window, lengths=None, centres=None, step=0):
    steps = torch.as_tensor(step).expand(len(query)).tolist()

    def one(b, t, keys, values):
        position = min(steps[b] + t, len(keys) - 1) if centres is None else centres[b, t]
        score = scorer(score_weight)
        return attend(query[b, t], keys, values, score, half_window, position, centres is not None)

    padding = None if lengths is None else padding_of(lengths, key.shape[1])
    return over_batch(query, key, value, padding, one)


def layer(query, keys, padding, parameters, score, alignment, half_window):
    """Luong's three scores and alignments. Bahdanau's attention is global concat."""

    def scores(state, sources):
        if score == "dot":
            return sources @ state
        if score == "general":
            return sources @ parameters["key_proj.weight"].T @ state
        matrix = torch.cat([parameters["query_proj.weight"], parameters["key_proj.weight"]], 1)
        pairs = torch.cat([state.expand(len(sources), -1), sources], 1)
        return torch.tanh(pairs @ matrix.T) @ parameters["score_weight"]

    def one(b, t, sources, values):
        state = query[b, t]
        if alignment == "global":
            return attend(state, sources, values, scores)
        if alignment == "local-m":
            return attend(state, sources, values, scores, half_window, min(t, len(sources) - 1))
        hidden = torch.tanh(parameters["position_predictor.0.weight"] @ state)
        position = len(sources) * torch.sigmoid(
            parameters["position_predictor.2.weight"][0] @ hidden
        )
        return attend(state, sources, values, scores, half_window, position, gaussian=True)

    return over_batch(query, keys, keys, padding, one)


def padding_of(lengths, keys):
    return torch.arange(keys, device=DEVICE) >= torch.as_tensor(lengths, device=DEVICE)[:, None]


def inputs(batch, queries, keys, dim, value_dim, dtype=torch.float32, scale=1.0):
    return {
        "query": randn(batch, queries, dim, dtype=dtype, scale=scale),
        "key": randn(batch, keys, dim, dtype=dtype, scale=scale),
        "value": randn(batch, keys, value_dim, dtype=dtype),
        "score_weight": randn(dim, dtype=dtype, scale=2 * dim**-0.5),
    }


def spoiled(tensor, padding):
    """A leaf with NaN under its padding."""
    return tensor.detach().masked_fill(padding[:, :, None], math.nan).requires_grad_()
