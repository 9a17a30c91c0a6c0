"""What a branch of a block can compute."""

from __future__ import annotations

from dataclasses import dataclass

from .layers import SILU, Activation, Linear, Norm, Parameter, Rope, Stack


@dataclass(frozen=True)
class Projected:
    """Projections of the input, something that mixes them, and a linear layer on the result."""

    projections: Stack
    output: Linear

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.projections, (self.output,)


@dataclass(frozen=True)
class Attention(Projected):
    """The projections' slices are the queries, the keys and the values. Without values, the keys serve as both."""

    name: str
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    rope: Rope | None
    head_norms: tuple[Norm, ...] = ()  # for each head's queries, keys and values, as far as they go
    slice_norms: tuple[Norm, ...] = ()  # likewise, but over all the heads at once
    softcap: float | None = None
    sinks: Parameter | None = None  # for each head, a score that takes a share of the softmax and has no value
    gated: bool = False  # each head's queries are followed by sigmoid gates for its output
    query_growth: tuple[float, int] | None = None  # (rate, period): queries grow by rate * log(1 + position // period)
    shares: str | None = None  # the attention whose keys and values it reads. It then projects only queries

    @property
    def cached_values_per_token(self) -> int:
        return 0 if self.shares else 2 * self.kv_heads * self.head_size


@dataclass(frozen=True)
class MLP(Projected):
    """The projections' slices are the gate and up."""

    activation: Activation = SILU


@dataclass(frozen=True)
class LayerInput(Projected):
    """Like an MLP that projects only the gate. Up is the token's embedding for this layer."""

    activation: Activation
    index: int


@dataclass(frozen=True)
class ShortConv(Projected):
    """The projections' slices are b, c and x, and they mix as c * conv(b * x)."""

    taps: Parameter  # [channels, 1, width]
    bias: Parameter | None


@dataclass(frozen=True)
class DeltaNet(Projected):
    """The gated delta rule, after a convolution.

    The projections' slices are the queries, keys and values as one, the output gates, the strengths and the decays.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: Parameter  # [channels, 1, width]
    log_rates: Parameter
    decay_biases: Parameter
    norm: Norm  # of each head's output


@dataclass(frozen=True)
class Experts:
    """A softmax over the router's scores weighs the `chosen` best of several MLPs."""

    name: str
    router: Linear
    chosen: int
    size: int
    renormalised: bool  # the chosen weights add up to 1
    activation: Activation = SILU
    bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs], with gate and up taking turns
    router_norm: Norm | None = None  # in place of the branch's norm
    scales: Parameter | None = None  # of each expert's weight
    shared: tuple[MLP, Linear] | None = None  # an expert that every token uses, and its sigmoid gate

    @property
    def count(self) -> int:
        return self.router.outputs

    @property
    def routing(self) -> Stack:
        return (self.router, self.shared[1]) if self.shared else (self.router,)

    def expert(self, index: int) -> MLP:
        name, hidden = f"{self.name}.{index}", self.router.inputs
        projections = tuple(Linear(f"{name}.{x}_proj", hidden, (self.size,), self.bias) for x in ("gate", "up"))
        return MLP(projections, Linear(f"{name}.down_proj", self.size, (hidden,), self.bias), self.activation)


@dataclass(frozen=True)
class Sum:
    """Of several branches on the same input."""

    branches: tuple[Branch, ...]


Body = Attention | MLP | LayerInput | ShortConv | DeltaNet | Experts | Sum


@dataclass(frozen=True)
class Branch:
    """x += residual_scale * norm_after(body(norm(x)))"""

    norm: Norm | None
    body: Body
    residual_scale: float = 1.0
    norm_after: Norm | None = None
