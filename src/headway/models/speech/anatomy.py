"""Finding the parts of a VITS graph. Exporters name its tensors differently, so it goes by shape.

    ids ─ text encoder ─ mean, spread, durations ┄ latent ─ flow ─ vocoder ─ samples

The dotted step repeats each phoneme for its duration and adds noise. It is left out and done in
numpy, a window at a time.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil, prod

from onnx import ModelProto, NodeProto

from headway.models.speech.graph import Graph, ints, waists


@dataclass(frozen=True)
class Layers:
    """A run of convolutions over time, so that any window of it can be computed alone."""

    model: ModelProto
    source: str
    reach: int  # columns of its input, to each side, that an output depends on
    scale: int  # columns out for each one in
    work: int  # multiplications for each column in


@dataclass(frozen=True)
class Anatomy:
    encoder: list[ModelProto]  # in turn; the last gives mean, spread and durations
    decoder: list[Layers]  # in turn: the flow's couplings, then the vocoder
    mask: str  # an input of the flow: which frames are not padding


def dissect(model: ModelProto) -> Anatomy:
    """Raises one of Python's own errors if the graph is of another kind."""
    graph = Graph(model)
    (durations,) = [node.output[0] for node in graph.of_type("Ceil")]
    timed = graph.downstream([durations])
    latent, upsamplers = _latent(graph, timed), graph.of_type("ConvTranspose")
    voiced = _back_to(graph, upsamplers[0], "Conv").input[0]
    flowing = graph.downstream([latent])
    flow = graph.computing([voiced], {latent, *(timed - flowing)})
    (mask,) = {name for node in flow for name in node.input} & (timed - flowing)
    couplings = list(waists(flow, flowing))[:-1]
    # Nearly all of the vocoder's reach is before its second upsampling, and most work is after.
    samples = graph.of_type("Tanh")[-1].output[0]
    cuts = [latent, *couplings, voiced, upsamplers[1].input[0], samples]
    return Anatomy(
        _encoder(graph, [*_statistics(graph, timed), durations]),
        [_layers(graph, [source, mask], end) for source, end in pairwise(cuts)],
        mask,
    )


def _statistics(graph: Graph, timed: set[str]) -> list[str]:
    """Mean and log spread, as (rows, phonemes, channels). The graph repeats them by a product."""
    repeats = [node for node in graph.of_type("MatMul") if node.input[0] in timed]
    logarithms = {name for node in graph.of_type("Exp") for name in node.input}
    transposes = graph.of_type("Transpose")
    spreads = {node.input[0] for node in transposes if node.output[0] in logarithms}
    return [node.input[1] for node in sorted(repeats, key=lambda n: n.output[0] in spreads)]


def _latent(graph: Graph, timed: set[str]) -> str:
    (noise,) = [n.output[0] for n in graph.of_type("RandomNormalLike") if n.output[0] in timed]
    noisy = graph.downstream([noise])
    name: str = next(n.output[0] for n in graph.of_type("Add") if n.output[0] in noisy)
    return name


def _back_to(graph: Graph, node: NodeProto, kind: str) -> NodeProto:
    while node.op_type != kind:
        node = graph.maker[node.input[0]]
    return node


def _encoder(graph: Graph, outputs: list[str]) -> list[ModelProto]:
    """Cut after each attention and feed-forward block, so that it can be paused there."""
    convolved = graph.downstream(node.output[0] for node in graph.of_type("Conv"))
    cuts = [[name] for name in waists(graph.computing(outputs), convolved)]
    return [graph.piece(given, wanted) for given, wanted in pairwise([[], *cuts, outputs])]


def _layers(graph: Graph, given: list[str], end: str) -> Layers:
    seen, work = {given[0]: (0.0, 1)}, 0  # each tensor's reach and scale
    for node in graph.computing([end], given):
        if not (sources := [seen[name] for name in node.input if name in seen]):
            continue
        reach, scale = max(sources)
        if node.op_type in ("Conv", "ConvTranspose"):
            work += scale * prod(graph.weights[node.input[1]].dims)
            scale *= ints(node, "strides", [1])[0]
            reach += max(ints(node, "pads", [0])) / scale
        seen.update(dict.fromkeys(node.output, (reach, scale)))
    reach, scale = seen[end]
    return Layers(graph.piece(given, [end]), given[0], ceil(reach), scale, work)
