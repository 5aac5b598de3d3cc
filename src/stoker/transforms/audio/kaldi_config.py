"""Kaldi's option files, such as `conf/mfcc.conf`."""

import os
from collections.abc import Mapping
from typing import Any

from stoker.core.errors import FormatError
from stoker.io.files import PathLike, open_lists
from stoker.io.lines import numbered_lines

_RENAMED = {
    "frame_length": "frame_length_ms",
    "frame_shift": "frame_shift_ms",
    "preemphasis_coefficient": "preemphasis",
    "sample_frequency": "sample_rate",
}
# These change no value, or matter only for audio that is refused anyway: stereo, or at another rate.
_IGNORED = {"allow_downsample", "allow_upsample", "channel", "debug_mel", "max_feature_vectors", "print_args"}
_IGNORED |= {"verbose", "vtln_high", "vtln_low"}
_ONLY_DEFAULT = {
    "blackman_coeff": 0.42,
    "min_duration": 0.0,
    "output_format": "kaldi",
    "round_to_power_of_two": True,
    "subtract_mean": False,
    "use_log_fbank": True,
    "use_power": True,
    "vtln_warp": 1.0,
}
_FLAGS = {"": True, "true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def read_options(path: PathLike, types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in a file, under the names and with the `types` that a transform's fields have."""
    path = os.path.expanduser(path)
    options = {}
    for number, line in numbered_lines([open_lists([path]).read_range(0).tobytes()], path):
        if option := line.partition(b"#")[0].strip().decode(errors="replace"):
            try:
                options.update(_parsed(option, types))
            except ValueError as error:
                raise FormatError(str(error), file=path, line=number) from None
    return options


def _parsed(option: str, types: Mapping[str, Any]) -> dict[str, Any]:
    flag, _, text = map(str.strip, option.partition("="))
    if not flag.startswith("--") or len(f"{flag}={text}".split()) > 1:
        raise ValueError(f"expected one option such as --num-mel-bins=40, but found {option[:80]!r}.")
    name = flag[2:].lower().replace("-", "_")
    name = _RENAMED.get(name, name)
    if name in _ONLY_DEFAULT:
        if _value(flag, text, type(default := _ONLY_DEFAULT[name])) != default:
            raise ValueError(f"{option} is not supported: only {flag}={str(default).lower()} is.")
    elif name in types:
        return {name: _value(flag, text, str if name == "window_type" else types[name])}
    elif name not in _IGNORED:
        raise ValueError(f"there is no option {flag[:80]} for these features. Is the file for another kind?")
    return {}


def _value(flag: str, text: str, kind: Any) -> Any:
    try:
        if kind is bool:
            return _FLAGS[text.lower()]
        if kind in (str, int):
            return kind(text)
        return int(number) if (number := float(text)).is_integer() else number
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
        raise ValueError(f"{flag} must be {expected}, but is {text[:80]!r}.") from None
