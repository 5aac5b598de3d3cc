"""Batches of similar lengths from a sorted buffer of samples."""

import inspect
import logging
import random
import warnings
from bisect import insort
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from numbers import Integral
from operator import attrgetter
from typing import Any

from stoker.core.errors import StokerError
from stoker.speechbrain.padded import PaddedBatch

log = logging.getLogger("stoker")

_ROUNDING = 2.0**-50  # More than the order of adding can change a ratio of doubles, for each item.


@dataclass(order=True)
class LengthItem:
    """A sample that is compared by its length alone."""

    length: float
    data: Any = field(compare=False)


@dataclass(order=True)
class RatioIndex:
    """A place in the buffer, and the padding ratio that taking it would give."""

    ratio: float
    index: int


def total_length_with_padding(lengths: Sequence[float]) -> float:
    """Return the size of a batch whose items are all padded to the longest."""
    return len(lengths) * max(lengths)


def padding_ratio(lengths: Sequence[float]) -> float:
    """Return the share of a padded batch that is padding.

    >>> padding_ratio([2, 4]), padding_ratio([0, 0])
    (0.25, 0.0)
    """
    total = total_length_with_padding(lengths)
    return 1.0 - sum(lengths) / total if total else 0.0


def indices_around_random_pivot(
    databuffer: Sequence[LengthItem],
    target_batch_numel: float,
    max_batch_size: int | None = None,
    max_batch_numel: float | None = None,
    max_padding_ratio: float | None = 0.2,
    randint_generator: Callable[[int, int], int] = random.randint,
) -> list[int]:
    """Return consecutive indices of an ascending buffer, grown from a random one.

    The window takes the neighbour that leaves less padding, until its padded size reaches
    `target_batch_numel` or a limit stops it. A pivot above `max_batch_numel` raises `StokerError`.

    >>> buffer = [LengthItem(length, None) for length in (3, 4, 5, 5, 9)]
    >>> indices_around_random_pivot(buffer, 12, randint_generator=lambda low, high: 2)
    [1, 2, 3]
    """
    end = len(databuffer) - 1
    most = end + 1 if max_batch_size is None else max_batch_size
    cap = inf if max_batch_numel is None else max_batch_numel
    limit = inf if max_padding_ratio is None else max_padding_ratio
    first = last = randint_generator(0, end)
    longest = total = shorter = longer = databuffer[first].length
    if longest > cap:
        raise _over_the_cap(databuffer[first].data, f"item {first} of the buffer", longest, cap)
    joined, size = [longest], 1
    while size < most and size * longest < target_batch_numel:
        size += 1
        left = right = inf  # The ratio with each neighbour.
        if first > 0 and (padded := size * longest) <= cap:
            shorter = databuffer[first - 1].length
            left = 1.0 - (total + shorter) / padded if padded else 0.0
        if last < end and (padded := size * (longer := databuffer[last + 1].length)) <= cap:
            right = 1.0 - (total + longer) / padded if padded else 0.0
        if left == right == inf:
            break
        if not (type(total) is type(shorter) is type(longer) is int):
            # SpeechBrain adds the candidate first, which rounds otherwise. Do that where it could decide.
            slack = _slack(total + shorter + longer) * size
            tied = left != inf != right and shorter != longer and abs(left - right) < slack
            if tied or abs(min(left, right) - limit) < slack:
                left = left if left == inf else padding_ratio([shorter, *joined])
                right = right if right == inf else padding_ratio([longer, *joined])
        if left <= right:
            if left > limit:
                break
            first, length = first - 1, shorter
        else:
            if right > limit:
                break
            last, length, longest = last + 1, longer, longer
        total = total + length  # `+=` would change a length that is a tensor.
        joined.append(length)
    return list(range(first, last + 1))


def _slack(total: Any) -> float:
    return _ROUNDING if isinstance(total, float) else 0 if isinstance(total, Integral) else inf


def dynamic_bucketed_batch(
    data: Iterable[Any],
    len_key: Any = None,
    len_fn: Callable[[Any], float] | None = len,
    min_sample_len: float | None = None,
    max_sample_len: float | None = None,
    buffersize: int | None = 1024,
    collate_fn: Callable[[list[Any]], Any] = PaddedBatch,
    sampler_fn: Callable[..., Iterable[int]] = indices_around_random_pivot,
    sampler_kwargs: Mapping[str, Any] | None = None,
    drop_end: bool = False,
    *,
    drop_oversized: bool = False,
) -> Generator[Any, None, None]:
    """Yield `collate_fn` of the samples that `sampler_fn` picks, whenever `buffersize` of them are waiting.

    A sample's length is `len_fn(sample[len_key])`; either may be `None`. Samples outside `min_sample_len` and
    `max_sample_len` are left out. One above the sampler's `max_batch_numel` raises `StokerError`, or with
    `drop_oversized` is left out and counted in the log. `drop_end` discards the buffer when the input ends.

    >>> options = {"target_batch_numel": 4, "randint_generator": lambda low, high: low}
    >>> list(dynamic_bucketed_batch(["ab", "wxyz", "cd"], collate_fn=list, sampler_kwargs=options))
    [['cd', 'ab'], ['wxyz']]
    """
    if len_key is None and len_fn is None:
        raise ValueError("give len_key, len_fn or both, so that samples can be measured")
    if buffersize is not None and buffersize < 0:
        raise ValueError(f"{buffersize=} cannot be negative")
    if not (callable(collate_fn) and (len_fn is None or callable(len_fn))):
        raise TypeError("collate_fn and len_fn must be functions")
    sampler = partial(sampler_fn, **(sampler_kwargs or {}))
    cap = _checked_cap(sampler)
    least = -inf if min_sample_len is None else min_sample_len
    most = inf if max_sample_len is None else max_sample_len
    bare = len_key is None and len_fn is len

    def batches() -> Generator[Any, None, None]:
        buffer: list[LengthItem] = []
        by_length, oversized, yielded, measurable = attrgetter("length"), 0, False, None
        try:
            for position, sample in enumerate(data):
                if bare and type(sample) is not measurable:
                    if isinstance(sample, Mapping):
                        raise ValueError(f"give len_key: one of {list(sample)}. A dict's length is no use.")
                    measurable = type(sample)
                length = sample if len_key is None else sample[len_key]
                if len_fn is not None:
                    length = len_fn(length)
                if not length >= 0:
                    name = _named(sample, f"sample {position}")
                    raise StokerError(f"{name} has the length {length}; expected 0 or more.")
                if not least <= length <= most:
                    continue
                if length > cap:
                    if not drop_oversized:
                        raise _over_the_cap(sample, f"sample {position}", length, cap)
                    oversized += 1
                    continue
                insort(buffer, LengthItem(length, sample), key=by_length)
                if len(buffer) == buffersize:
                    yielded = True
                    yield collate_fn(_take(buffer, sampler(buffer)))
        finally:
            if oversized:
                log.warning("left out %d samples that are longer than max_batch_numel=%s", oversized, cap)
        if drop_end and buffer and not yielded:
            problem = f"drop_end discarded all {len(buffer)} samples, as they never filled {buffersize=}"
            warnings.warn(problem, stacklevel=2)
        while buffer and not drop_end:
            yield collate_fn(_take(buffer, sampler(buffer)))

    return batches()


def _checked_cap(sampler: "partial[Iterable[int]]") -> float:
    """Raise if the sampler cannot be called with a buffer. Return the longest sample that it can take."""
    try:
        inspect.signature(sampler.func).bind(*sampler.args, [], **sampler.keywords)
    except TypeError as error:
        raise TypeError(f"sampler_kwargs do not fit sampler_fn: {error}") from None
    except ValueError:  # Some built-in functions have no signature.
        return inf
    if sampler.func is not indices_around_random_pivot:
        return inf
    if sampler.keywords.get("target_batch_numel") is None:
        raise TypeError("target_batch_numel must be a number")
    cap = sampler.keywords.get("max_batch_numel")
    return inf if cap is None else cap


def _take(buffer: list[LengthItem], indices: Iterable[int]) -> list[Any]:
    """Remove these items from the buffer, and return their samples from the highest down."""
    chosen, size = sorted(indices, reverse=True), len(buffer)
    if chosen and -size <= chosen[-1] < 0:
        chosen = sorted((i + size if i < 0 else i for i in chosen), reverse=True)
    if not chosen or chosen[-1] < 0 or chosen[0] >= size or len(set(chosen)) < len(chosen):
        raise ValueError(f"sampler_fn must return one or more distinct indices below {size}; got {chosen}")
    return [buffer.pop(i).data for i in chosen]


def _named(sample: Any, place: str) -> str:
    keys = [sample[key] for key in ("id", "__key__") if key in sample] if isinstance(sample, Mapping) else []
    return f"{place} ({keys[0]!r})" if keys else place


def _over_the_cap(sample: Any, place: str, length: float, cap: float) -> StokerError:
    return StokerError(
        f"{_named(sample, place)} has the length {length}, above max_batch_numel={cap}. Raise the cap, or "
        "pass drop_oversized=True to dynamic_bucketed_batch."
    )
