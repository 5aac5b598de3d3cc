"""`nnet3-merge-egs` and `nnet3-chain-merge-egs`: egs of one shape, joined into minibatches."""

import re
from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np

from stoker.core import memory
from stoker.core.errors import FormatError
from stoker.egs.runs import Run, Summary
from stoker.formats.kaldi.cursor import placed
from stoker.formats.kaldi.egs import matrices
from stoker.formats.kaldi.egs.indexes import Indexes, decode_indexes, encode_indexes
from stoker.formats.kaldi.egs.outline import (
    DERIV_WEIGHTS,
    GRAPHS,
    PER_OUTPUT,
    SPARSE,
    WEIGHT,
    Eg,
    IoOutline,
    Kind,
    Outline,
    OutputOutline,
    Payload,
    assembled,
    outline_of,
)
from stoker.formats.kaldi.egs.relabel import language_of
from stoker.formats.kaldi.specifiers import decode_name, encode_name

_DEFAULT_SIZES = {"chain": "64", "plain": "256"}
_RANGE = re.compile(r"\s*\+?(\d{1,9})\s*(?::\s*\+?(\d{1,9})\s*)?", re.ASCII)

Sizes = list[tuple[int, int]]  # Ranges that include both ends.


def _parse_range(text: str, whole: str) -> tuple[int, int]:
    found = _RANGE.fullmatch(text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise ValueError(
            f"cannot read {text!r} in the minibatch size {whole!r}; expected a form such as 64, "
            "128,64 or 1:32,64 or 150=64,32/300=32,16"
        )
    return int(found[1]), int(found[2] or found[1])


class MinibatchRules:
    """A set of sizes such as `1:32,64`, or a set for each size of eg such as `150=64,32/300=32`.

    >>> rules = MinibatchRules("120=16,4:6/180=8")
    >>> rules.largest(140), rules.largest(140, most=15), rules.largest(160, most=7)
    (16, 6, 0)
    """

    def __init__(self, text: str) -> None:
        self._rules: dict[int, Sizes] = {}
        for rule in text.split("/"):
            head, equals, sizes = rule.rpartition("=")
            eg_size = _parse_range(head, text)[0] if equals or "/" in text else 0
            if eg_size in self._rules or ":" in head:
                raise ValueError(f"the minibatch size {text!r} must name each size of eg singly, and once")
            self._rules[eg_size] = [_parse_range(size, text) for size in sizes.split(",")]

    def largest(self, eg_size: int, *, most: int = 2**31) -> int:
        """Return the largest minibatch of at most `most` egs of this size that is allowed, or 0."""
        sizes = self._rules[min(self._rules, key=lambda size: abs(size - eg_size))]
        return max((min(high, most) for low, high in sizes if low <= most), default=0)


@lru_cache(1024)
def _shape(outline: Outline) -> tuple[Hashable, int, list[int]]:
    """Return what egs must share to be merged, the size of this one, and the places of its weights."""
    if outline.outputs and outline.merged:
        raise FormatError("this chain eg is merged already, and cannot be merged again")
    if len({io.name for io in outline.ios}) < len(outline.ios):
        raise FormatError("this eg has two inputs of one name, so it cannot be merged")
    weights = [outline.first_payload(i) + WEIGHT for i in range(len(outline.outputs))]
    return outline.shape, max(member.indexes.rows for member in outline.members), weights


@lru_cache(1024)
def _in_language(outline: Outline, language: bytes) -> Outline:
    first, *rest = outline.outputs
    return outline_of(outline.ios, (first._replace(name=f"output-{decode_name(language)}"), *rest))


@lru_cache(256)
def _stacked_indexes(indexes: Indexes, count: int, stride: int) -> Indexes:
    triples = decode_indexes(indexes)
    return encode_indexes((n + k * stride, t, x) for k in range(count) for n, t, x in triples)


@lru_cache(256)
def _interleaved_indexes(indexes: Indexes, count: int) -> Indexes:
    times = sorted((t, x) for _, t, x in decode_indexes(indexes))
    return encode_indexes((k, t, x) for t, x in times for k in range(count))


def _merge_io(egs: Sequence[Eg], i: int, stride: int, compress: bool) -> tuple[IoOutline, Payload]:
    io = egs[0][0].ios[i]
    forms, payloads = [outline.ios[i].form for outline, _ in egs], [payloads[i] for _, payloads in egs]
    payload: Payload
    if forms.count(SPARSE) == len(forms):
        form, payload = SPARSE, b"".join(payloads)
    else:
        stack = memory.empty((len(egs), io.indexes.rows, io.columns), np.float32)
        matrices.decode_into(stack, forms, payloads)
        matrix = stack.reshape(len(egs) * io.indexes.rows, io.columns)
        form, payload = matrices.store_dense(matrix, compress=compress)
    return io._replace(indexes=_stacked_indexes(io.indexes, len(egs), stride), form=form), payload


def _merge_output(egs: Sequence[Eg], i: int) -> tuple[OutputOutline, Sequence[Payload]]:
    outline, first_payloads = egs[0]
    output, at, count = outline.outputs[i], outline.first_payload(i), len(egs)
    if count == 1:
        return output, first_payloads[at : at + PER_OUTPUT]
    graphs = [payloads[at + GRAPHS] for _, payloads in egs]
    if output.end_to_end:
        graph = b"".join(graphs)
    else:
        from stoker.formats.kaldi.egs.graphs import join

        graph = join(graphs)
    given, derivs = [payloads[at + DERIV_WEIGHTS] for _, payloads in egs], b""
    if any(given):
        ones = np.ones(output.indexes.rows, np.float32).tobytes()
        by_eg = np.frombuffer(b"".join([weights or ones for weights in given]), np.float32)
        derivs = by_eg.reshape(count, -1).T.tobytes()
    indexes = _interleaved_indexes(output.indexes, count)
    merged = output._replace(
        indexes=indexes, num_sequences=count, alignment_size=0, deriv_size=len(derivs) // 4
    )
    return merged, (first_payloads[at + WEIGHT], graph, b"", derivs)


def merge_egs(egs: Sequence[Eg], *, compress: bool = False) -> Eg:
    """Return one eg that holds all of these, which have one shape."""
    outline = egs[0][0]
    stride = 1 + max((n for n, _, _ in decode_indexes(outline.ios[0].indexes)), default=0)
    by_name = sorted(range(len(outline.ios)), key=lambda i: encode_name(outline.ios[i].name))
    ios = [_merge_io(egs, i, stride, compress) for i in by_name]
    return assembled(ios, [_merge_output(egs, i) for i in range(len(outline.outputs))])


class _Queue:
    """Egs of one shape that wait for a minibatch, with the key, file and byte of each."""

    def __init__(self, rules: MinibatchRules, eg_size: int, suffix: bytes) -> None:
        self.rules, self.eg_size, self.suffix = rules, eg_size, suffix
        self.full = rules.largest(eg_size)
        self.egs: list[Eg] = []
        self.places: list[tuple[bytes, tuple[str, int]]] = []

    def pop(self, count: int, compress: bool) -> Eg:
        try:
            merged = merge_egs(self.egs[:count], compress=compress)
        except FormatError as error:
            key, place = self.places[getattr(error, "item", 0)]
            raise placed(error, key, *place) from None
        del self.egs[:count], self.places[:count]
        return merged


def merge(
    source: str,
    destination: str,
    *,
    minibatch_size: int | str | None = None,
    compress: bool = False,
    multilingual_eg: bool = False,
    kind: Kind | None = None,
    allow_commands: bool = False,
) -> Summary:
    """Merge the egs of an rspecifier into minibatches, and write those to a wspecifier.

    `minibatch_size` is a number (by default 64 for chain egs and 256 for plain ones) or Kaldi's set of
    sizes, such as `"1:32,64"`. Egs left over that fill no allowed size are skipped, and counted.
    `multilingual_eg` names a chain eg's first output after the `?lang=` of its key.
    """
    sizes = _DEFAULT_SIZES if minibatch_size is None else dict.fromkeys(_DEFAULT_SIZES, str(minibatch_size))
    rules = {name: MinibatchRules(text) for name, text in sizes.items()}
    queues = dict[Hashable, _Queue]()
    with Run(destination, allow_commands=allow_commands) as run:
        summary, [writer], egs = run.summary, run.writers, run.egs(source, kind)

        def write(queue: _Queue, count: int) -> None:
            key = b"merged-%d-%d%s" % (summary.written, count, queue.suffix)
            writer.write(key, queue.pop(count, compress))
            summary.written += 1

        for key, (outline, payloads) in egs:
            summary.read += 1
            try:
                language = language_of(key) if multilingual_eg and outline.outputs else b""
                if language is None:
                    raise FormatError("a multilingual eg needs a key that ends like '?lang=en'")
                outline = _in_language(outline, language) if language else outline
                shape, size, weights = _shape(outline)
            except FormatError as error:
                raise egs.locate(error, key) from None
            group = shape, *[payloads[place] for place in weights]
            if (queue := queues.get(group)) is None:
                queue = queues[group] = _Queue(rules[outline.kind], size, language and b"?lang=" + language)
            queue.egs.append((outline, payloads))
            queue.places.append((key, egs.place))
            if len(queue.egs) == queue.full:
                write(queues.pop(group), queue.full)
        for queue in queues.values():
            while count := queue.rules.largest(queue.eg_size, most=len(queue.egs)):
                write(queue, count)
            if left := len(queue.egs):
                summary.skipped["too few to fill a minibatch (a size such as 1:64 keeps all)"] += left
    return summary.finish()
