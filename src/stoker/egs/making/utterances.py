"""Matching each utterance's features with its targets, and gathering utterances into batches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

from stoker.core.errors import FormatError
from stoker.egs.making.objects import Posterior, PosteriorAt, SupervisionAt, cropped, matrix_at, vector_at
from stoker.egs.summary import Summary
from stoker.formats.kaldi.cursor import Cursor
from stoker.formats.kaldi.egs.parse import Matrix, Supervision
from stoker.formats.kaldi.reading import Lookup, TableReader
from stoker.formats.kaldi.specifiers import decode_name

T = TypeVar("T")

_BATCH_BYTES, _BATCH_UTTERANCES = 1 << 22, 2048


class Utterance(NamedTuple):
    key: bytes
    frames: int  # Those that count for splitting.
    features: Matrix
    targets: Posterior | Supervision
    ivectors: Matrix | None
    deriv_weights: bytes | None
    file: str  # Where the targets were read.
    byte: int

    def error(self, problem: str) -> FormatError:
        """Return an error about the targets."""
        return FormatError(problem, file=self.file, byte=self.byte, key=decode_name(self.key))


class Inputs(NamedTuple):
    """The tables, and what their records must satisfy. There are `num_pdfs` for posteriors only."""

    features: str
    targets: str
    ivectors: str | None
    deriv_weights: str | None
    num_pdfs: int | None
    subsampling: int
    shortest: int
    ivector_period: int
    ivector_tolerance: int
    target_tolerance: int
    allow_commands: bool


class Utterances:
    """The utterances that egs can be made of. The others are counted in `summary`."""

    def __init__(self, stack: ExitStack, inputs: Inputs, summary: Summary) -> None:
        def keyed(name: str, parse: Callable[[Cursor], T], **options: Any) -> Lookup[T]:
            return stack.enter_context(Lookup(stack.enter_context(table(name, parse, **options))))

        self._inputs, self._summary = inputs, summary
        table = partial(TableReader, allow_commands=inputs.allow_commands)
        self._targets: Lookup[Posterior | Supervision]
        self._targets = keyed(inputs.targets, PosteriorAt() if inputs.num_pdfs else SupervisionAt())
        self._deriv_weights = keyed(inputs.deriv_weights, vector_at) if inputs.deriv_weights else None
        self._ivectors = keyed(inputs.ivectors, matrix_at, crop=cropped) if inputs.ivectors else None
        features = table(inputs.features, matrix_at, crop=cropped, skipped=summary.skipped)
        self._features = stack.enter_context(features)

    def batches(self) -> Iterator[list[Utterance]]:
        """Yield runs of utterances whose matrices have one form and width, and whose labels one dimension."""
        batch: list[Utterance] = []
        size, common = 0, None
        for key, features in self._features:
            self._summary.read += 1
            found = self._match(key, features)
            if isinstance(found, str):
                self._summary.skip(key, found)
                continue
            targets, ivectors = found.targets, found.ivectors
            stored, labels = (
                (targets.stored, 0) if isinstance(targets, Posterior) else (targets.graphs, targets.label_dim)
            )
            shape = features[0], features[2], labels, ivectors and (ivectors[0], ivectors[2])
            if batch and (shape != common or size > _BATCH_BYTES or len(batch) == _BATCH_UTTERANCES):
                yield batch
                batch, size = [], 0
            batch.append(found)
            size, common = (
                size + len(features[3]) + len(stored) + (len(ivectors[3]) if ivectors else 0),
                shape,
            )
        if batch:
            yield batch

    def _match(self, key: bytes, features: Matrix) -> Utterance | str:
        """Return the utterance, or the reason to skip it."""
        inputs, frames, table = self._inputs, features[1], self._targets.table
        ivectors = deriv_weights = None
        if (targets := self._targets.get(key)) is None:
            return "not in the table of targets"
        if self._ivectors:
            if (ivectors := self._ivectors.get(key)) is None:
                return "not in the table of ivectors"
            if (
                not ivectors[1]
                or abs(frames - ivectors[1] * inputs.ivector_period) > inputs.ivector_tolerance
            ):
                return "of another length than its ivectors (check --online-ivector-period)"
        outputs = targets.frames if isinstance(targets, Posterior) else targets.frames_per_sequence
        if self._deriv_weights:
            if (deriv_weights := self._deriv_weights.get(key)) is None:
                return "not in the table of derivative weights"
            if abs(len(deriv_weights) // 4 - outputs) > inputs.target_tolerance:
                return "of another length than its derivative weights"
        if abs(outputs - -(-frames // inputs.subsampling)) > inputs.target_tolerance:
            return "of another length than its targets (check --frame-subsampling-factor)"
        if isinstance(targets, Supervision):
            frames = min(frames, outputs * inputs.subsampling)
            if targets.end_to_end or targets.num_sequences != 1:
                problem = "only a constrained supervision of one sequence can be cut into chunks"
                raise table.locate(FormatError(problem), key)
        elif targets.classes > (inputs.num_pdfs or 0):
            problem = (
                f"the pdf {targets.classes - 1} is not below --num-pdfs={inputs.num_pdfs}; "
                "if these are transition ids, convert them with ali-to-pdf"
            )
            raise table.locate(FormatError(problem), key)
        if frames < inputs.shortest:
            return f"shorter than {inputs.shortest} frames"
        return Utterance(key, frames, features, targets, ivectors, deriv_weights, *table.place)
