"""What every transform of waveforms asks of its input."""

import math

from stoker.core import lazy
from stoker.core.arrays import Array
from stoker.core.errors import StokerError
from stoker.core.stream import Stream
from stoker.io.derived import first_flagged
from stoker.source.column import Column
from stoker.source.transform import Scope


def check_rate(name: str, rate: float | None) -> None:
    if rate is not None and not 1 <= rate < math.inf:
        raise ValueError(f"{name}={rate} must be a number of samples a second, such as 16000")


def is_waveform(stream: Stream) -> bool:
    return stream.is_array and stream.timed and stream.dtype.kind == "f" and len(stream.frame_shape) <= 1


def require_waveform(transform: object, column: Column, scope: Scope) -> None:
    if not is_waveform(stream := column.stream):
        raise ValueError(
            f"{type(transform).__name__} needs samples as floats from -1 to 1, but {scope.name!r} is {stream}"
        )


def require_mono(transform: object, column: Column, scope: Scope) -> None:
    require_waveform(transform, column, scope)
    if column.stream.shape not in ((), (1,)):
        name = type(transform).__name__
        raise ValueError(
            f"{name} needs mono audio, but {scope.name!r} is {column.stream}; read it with channel=0"
        )


def known_rates(column: Column, count: int) -> Array:
    """Return the sample rate of each of `count` records, or 0 where it is not known."""
    own = None if column.stream.rate else column.rates()
    return lazy.constant(column.stream.rate or 0, count) if own is None else own


def first_other(rates: Array, rate: float) -> int | None:
    """Return the first record whose rate is known, and is not this one."""
    return first_flagged(lazy.rowwise(_is_other, rates, rate=rate))


def _is_other(rates: Array, *, rate: float) -> Array:
    other: Array = (rates != rate) & (rates > 0)
    return other


def rates_of(column: Column, scope: Scope, given: float | None, option: str) -> Array:
    """Return the sample rate of each record. It is 0 for one that is known to be unreadable."""
    count = len(scope.table)
    if column.stream.rate or column.rates() is not None:
        rates = known_rates(column, count)
    elif given or not count:
        rates = lazy.constant(given or 0, count)
    else:
        raise ValueError(f"the sample rate of {scope.name!r} is not known; give it as {option}=")
    if given and (i := first_other(rates, given)) is not None:
        raise StokerError(
            f"record {scope.table.ids[i]!r} has {rates[i]} samples a second, but {option}={given}. "
            f"Leave that out, or put Resample({given}) first."
        )
    return rates


def common_rate(transform: object, column: Column, scope: Scope, given: float | None) -> float:
    """Return the sample rate of all the records."""
    rates, ids = rates_of(column, scope, given, "sample_rate"), scope.table.ids
    if (first := first_other(rates, 0)) is None:
        return given or column.stream.rate or 16000
    if (i := first_other(rates, rates[first])) is not None:
        raise StokerError(
            f"{type(transform).__name__} needs one sample rate, but {ids[first]!r} has {rates[first]} Hz and "
            f"{ids[i]!r} {rates[i]} Hz. Put Resample before it."
        )
    rate: float = rates[first].item()
    return rate
