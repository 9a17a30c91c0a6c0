"""What passes between the engine and a runner, as plain data."""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .adapter import Adapter

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Why sampling failed.
NOT_A_NUMBER = "the model's logits are NaN or infinite"
NO_TOKEN_ALLOWED = "the sampling settings rule out every token"

CARRIED = -1  # in place of a token: the one that the plan before this samples for the same sequence
DRAFTED = -2  # in place of a speculative token: whichever the draft model proposes

RopePosition = tuple[int, int, int]  # a rotary position on three axes: time, row and column


@dataclass(frozen=True)
class Sampling:
    """What a runner needs to choose a token."""

    temperature: float = 0.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # fits a signed 64-bit integer
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    logprobs: int | None = None
    logprobs_temperature: float = 1.0  # logprobs are of the raw logits divided by this

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class Routing(NamedTuple):
    """How a step's cost depends on its rows, where each uses only some experts."""

    chosen_share: float = 1.0  # of a layer's experts, those that a row uses
    weight_share: float = 0.0  # of the weights that a row uses, those in experts

    def weights_read(self, rows: int) -> float:
        """To be expected, in units of one row's."""
        touched = 1 - (1 - self.chosen_share) ** rows
        return 1 - self.weight_share + self.weight_share * touched / self.chosen_share


DENSE = Routing()


class ImageSpan(NamedTuple):
    """What images change for one chunk."""

    embeddings: Sequence[tuple[int, NDArray[Any]]] = ()  # each a first row, and float32 rows in place of the tokens'
    shift: int = 0  # from a row's position to its rotary position
    rope_positions: Sequence[RopePosition] = ()  # for the first rows, in place of that
    axes: Sequence[int] = ()
    two_way: bool = False  # the rows of each embedding also attend to its later rows


class Sample(NamedTuple):
    """Asks for a token to be chosen from one row's logits."""

    sampling: Sampling
    completion_index: int = 0
    banned_token_ids: frozenset[int] = frozenset()
    history: Sequence[int] = ()  # the prompt and the output so far; empty without penalties
    prompt_length: int = 0
    mask: bytes | None = None  # a bit for each token, from the lowest; 1 allows it
    forced: int | None = None  # the token is known, and only its logprobs are wanted
    wants_logits: bool = False  # the engine samples it itself, after running the request's logits processors


class Scoring(NamedTuple):
    """Asks how likely each of `targets` is, after the chunk's rows from `first_row` on."""

    first_row: int
    targets: Sequence[int]
    num_logprobs: int


class Interior(NamedTuple):
    """The residual stream that a request can read and add to. Layer i is the output of block i."""

    num_layers: int
    width: int


class Reading(NamedTuple):
    """Asks for the outputs of some layers, at the positions from `start` on.

    A runner that computes a prompt only when it has all of it gives them then, which is at `is_last` or sooner.
    """

    layers: Sequence[int]
    start: int
    is_last: bool  # the chunk ends with the last known token
    sums: Sequence[array[float]] = ()  # for each layer, in float64. If given, the rows are added to them, and not kept


class States(NamedTuple):
    """The answer to a `Reading`. These are `array`s, since the engine's thread calls no NumPy."""

    num_rows: int
    layers: Sequence[array[float]]  # float32 rows end to end, or the new sums


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. Its block table covers them, and already holds all earlier ones."""

    token_ids: Sequence[int]
    first_position: int
    block_table: Sequence[int]
    sample: Sample | None  # from the last known token's row
    sequence_id: int = 0
    adapter: Adapter | None = None
    scoring: Scoring | None = None
    pooled_rows: int = 0  # asks for the sum of the final hidden states of this many last rows
    verifications: Sequence[Sample] = ()  # one for each speculative token. These come last, after `sample`'s row
    extra_passes: Sequence[Sample] = ()  # each goes on from the token sampled before. The table covers those too
    image_span: ImageSpan | None = None
    window_table: Sequence[int] = ()  # for the layers that keep only a window. Blocks before that are gone
    slots: Mapping[int, int] = {}  # by a number of tokens, the state's slot: to read at its start, or to write later
    steering: Mapping[int, array[float]] = {}  # by layer, a float32 vector to add to each row's output
    reading: Reading | None = None
    final_states: array[float] | None = None  # float32 rows that go straight to the final norm, in place of tokens
    known_tokens: Sequence[int] = ()  # all of the sequence's, if its speculative tokens are `DRAFTED`

    @property
    def is_tapped(self) -> bool:
        return bool(self.steering) or self.reading is not None

    @property
    def end_position(self) -> int:
        return self.first_position + len(self.token_ids)

    def sampled_rows(self) -> Iterator[tuple[int, Sample]]:
        """Each row whose logits are needed, in order, with what to do with them."""
        if self.scoring is not None:
            sampling = Sampling(logprobs=self.scoring.num_logprobs)
            for row, target in enumerate(self.scoring.targets, self.scoring.first_row):
                yield row, Sample(sampling, forced=target)
        if self.sample is not None:
            yield from enumerate((self.sample, *self.verifications), len(self.token_ids) - 1 - len(self.verifications))

    def extra_pass(self, index: int) -> Chunk:
        """The chunk of a further pass, with a blank for its token."""
        position, span = self.end_position + index, self.image_span and ImageSpan(shift=self.image_span.shift)
        return self._replace(
            token_ids=(0,), first_position=position, sample=self.extra_passes[index], extra_passes=(), image_span=span
        )


Plan = Sequence[Chunk]


def samples_of(plan: Plan) -> list[tuple[Sample, int]]:
    """Every sample of a plan, with the position of the token that it is for."""
    return [(sample, chunk.first_position + row + 1) for chunk in plan for row, sample in chunk.sampled_rows()]


class Scored(NamedTuple):
    token_id: int
    logprob: float
    rank: int


class Sampled(NamedTuple):
    token_id: int
    logprobs: Sequence[Scored] | None = None  # this token's first, then the likeliest tokens'
    logits: NDArray[Any] | None = None  # in place of both, if they were asked for


SampleResult = Sampled | Exception


class ChunkResult(NamedTuple):
    tokens: Sequence[Sampled] = ()
    error: Exception | None = None  # fails this chunk's request alone
    scores: Sequence[Sampled] = ()
    hidden: NDArray[Any] | None = None
    states: States | None = None  # of speculative tokens too, accepted or not
    num_drafted: int = 0  # none, while the draft model is still reading the known tokens


def collect_results(
    plan: Plan, outcomes: Iterable[SampleResult], sums: Iterable[NDArray[Any]] = ()
) -> list[ChunkResult]:
    """Hand each chunk its share of the outcomes to `samples_of`, and of the pooled sums."""
    outcomes, sums, results = iter(outcomes), iter(sums), []
    for chunk in plan:
        num_scores = len(chunk.scoring.targets) if chunk.scoring else 0
        own = [next(outcomes) for _ in range(num_scores + (chunk.sample is not None))]
        sampled = [outcome for outcome in own if not isinstance(outcome, Exception)]
        error = next((outcome for outcome in own if isinstance(outcome, Exception)), None)
        if chunk.verifications:
            checked = [next(outcomes) for _ in chunk.verifications]
            sampled += () if error else _confirmed(chunk.token_ids[-len(checked) :], sampled[-1], checked)
        results.append(
            ChunkResult(sampled[num_scores:], error, sampled[:num_scores], next(sums) if chunk.pooled_rows else None)
        )
    return results


def _confirmed(speculative: Sequence[int], last: Sampled, outcomes: Sequence[SampleResult]) -> Iterator[Sampled]:
    """What follows accepted speculative tokens. A failure is left for the next step, since the reply may end first."""
    for token_id, outcome in zip(speculative, outcomes, strict=True):
        if token_id != last.token_id or isinstance(outcome, Exception):
            return
        yield (last := outcome)
