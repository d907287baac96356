"""What the draft heads share: their view of the target, and the two graphs that each is made of."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import TypeAlias

from foredraft.checkpoint import Config
from foredraft.errors import ModelError
from foredraft.models.blocks import Decoder
from foredraft.models.families import graph_for, text_config
from foredraft.models.graph import Embed, Graph, KeyValues, Matrix, Value, Vector, inputs_of
from foredraft.models.settings import size

_LAYER = re.compile(r"(?:layers|h)\.(\d+)\.")

Forward: TypeAlias = Callable[[Decoder, KeyValues], tuple[Value, Value]]
"""From the hidden rows: what a row hands to its children, and what the output matrix reads."""


@dataclass(frozen=True)
class Head:
    """A head keeps all that it knows of a text in the target's cache, so it never reads a prompt or catches up.

    Its `target` is the target's graph, with more ops that store the head's states as each row is read. The logits are
    the same bits. Its `step` adds tentative rows to that cache, and gives the guesses' logits.
    """

    target: Graph
    step: Graph
    block: tuple[int, ...] = ()
    """For a head that guesses a block in one pass, the tokens that stand in for those after the text's last."""

    @property
    def whole(self) -> Graph:
        """Both graphs' ops, only to find their tensors."""
        return replace(self.target, ops=(*self.target.ops, *self.step.ops))

    @property
    def own_matrices(self) -> set[Matrix]:
        """Those that it does not borrow from the target."""
        return {matrix for matrix in self.whole.matrices if matrix.parts[0][0].startswith("draft.")}


class Target:
    """The model that a head guesses for."""

    def __init__(self, config: Config) -> None:
        self.config = text_config(config)
        self.graph = graph_for(config)
        self.embeddings = next(op.table for op in self.graph.ops if isinstance(op, Embed) and op.table.role == "tokens")
        self.width = self.embeddings.inputs
        inputs: dict[int, Value] = {}
        for op in self.graph.ops:
            for tensors in vars(op).values():
                if isinstance(tensors, Matrix | Vector) and (layer := _LAYER.match(tensors.parts[0][0])):
                    inputs.setdefault(int(layer[1]), inputs_of(op)[0])
        self.layers = len(inputs)
        self.hidden = [*inputs.values(), self.graph.output.x]
        """Each layer's input, and then the normalised output of the last."""

    def hidden_at(self, head: Config, layers: object) -> list[Value]:
        if not (isinstance(layers, list) and 0 < len(layers) <= len(self.hidden) + 3):
            raise self.mismatch(head, f"it reads the layers {layers!r:.60}")
        if not all(type(layer) is int and 0 <= layer <= self.layers for layer in layers):
            raise self.mismatch(head, f"it reads the layers {layers!r:.60}, and there are {self.layers}")
        return [self.hidden[layer] for layer in layers]

    def check(self, head: Config, *, width: int, vocab_size: int, layers: int | None = None) -> None:
        sizes = [("a width of {}", width, self.width), ("{} tokens", vocab_size, self.graph.vocab_size)]
        for what, expected, found in [*sizes, ("{} layers", layers or self.layers, self.layers)]:
            if expected != found:
                raise self.mismatch(head, f"it expects {what.format(expected)}, not {found}")

    def mismatch(self, head: Config, difference: str) -> ModelError:
        trained = head.section("speculators_config").section("verifier").text("name_or_path", default="")
        model = f"{trained!r:.100}" if trained else "another model"
        return ModelError(
            f"{head.source} is a head for {model}, not for {self.config.source}: {difference}; use that model's own"
        )

    def output_for(self, net: Decoder, tensors: Container[str]) -> Matrix:
        """The head's own output matrix, which may have fewer tokens, or else the target's."""
        if "draft.lm_head.weight" not in tensors and net.width == self.width:
            return self.graph.head
        tokens = size(net.config, "draft_vocab_size", default=self.graph.vocab_size, limit=self.graph.vocab_size)
        return Matrix((("draft.lm_head.weight", tokens),), net.width, "tokens")


def inputs_after(layers: object) -> object:
    """SpecForge and DFlash number a layer's output, which is the next one's input."""
    return [layer + 1 if type(layer) is int else layer for layer in layers] if isinstance(layers, list) else layers


def chained(
    target: Target, new: Callable[[], Decoder], hidden: Callable[[Decoder], Value], forward: Forward, output: Matrix
) -> Head:
    """A head whose row reads its own token and its parent's hidden row: the target's `hidden`, or else the head's.

    The target's pass runs as much of `forward` as gives the head's keys and values.
    """
    graft, step = new(), new()
    graft.serve(target.graph, grafted=True, start=1)
    features = hidden(graft)
    graft.remember(features, rows := graft.hidden_rows(features.width))
    forward(graft, rows)

    step.serve(target.graph, grafted=False, start=1)
    handed_on, normed = forward(step, rows := step.hidden_rows(features.width))
    step.remember(handed_on, rows)
    return Head(graft.graft_onto(target.graph), step.logits(normed, head=output))
