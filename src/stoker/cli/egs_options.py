"""Kaldi's two option syntaxes: `--name=value` for its programs and `--name value` for its scripts."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from stoker.io.lines import read_text

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Option(NamedTuple):
    """`convert` turns the typed value into the function's argument, or raises `ValueError`.

    An option with `only` exists for that kind of egs alone. One that is not `passed` has no effect.
    """

    convert: Callable[[str], Any]
    help: str
    only: str | None = None
    passed: bool = True


Options = Mapping[str, Option]  # By name, spelled with "-".


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text.lower()]


def integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,30}", text) or not -(2**31) <= int(text) < 2**31:
        raise ValueError("expected an integer of 32 bits")
    return int(text)


def real(text: str) -> float:
    if not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        raise ValueError("expected a number")
    return float(text)


def _convert(options: Options, name: str, value: str | None, typed: str) -> tuple[str, Any]:
    name = name.lower().replace("_", "-")
    if name not in options:
        raise ValueError(f"unknown option {typed!r}; --help lists the options")
    convert = options[name].convert
    if value is None and convert is not boolean:
        raise ValueError(f"the option {typed!r} needs a value, as in --{name}=VALUE")
    try:
        return name, convert("true" if value is None else value.strip())
    except ValueError as error:
        raise ValueError(f"bad option {typed!r}: {error}") from None


def _split(argument: str) -> tuple[str, str | None]:
    name, equals, value = argument[2:].partition("=")
    return name, value if equals else None


def _config_lines(path: str) -> list[str]:
    try:
        return [text for line in read_text(path).split("\n") if (text := line.partition("#")[0].strip())]
    except OSError as error:
        raise ValueError(f"cannot read the config file {path!r}: {error.strerror}") from None


def _program_config(path: str) -> list[str]:
    lines = _config_lines(path)
    if bad := [line for line in lines if not line.startswith("--")]:
        raise ValueError(f"{path}: expected lines of the form --name=value, but found {bad[0]!r}")
    return lines


def _script_config(path: str, options: Options) -> Iterator[tuple[str, Any]]:
    for line in _config_lines(path):
        name, equals, setting = line.removeprefix("export ").partition("=")
        if not equals:
            raise ValueError(f"{path}: expected lines of the form name=value, but found {line!r}")
        if name.replace("_", "-") in options:  # It may set other variables too.
            yield _convert(options, name, setting.rstrip(";").strip("'\""), line)


def parse_program(arguments: list[str], options: Options) -> tuple[dict[str, Any], list[str]]:
    """Return the options that are set, and the other arguments. `--help` anywhere overrides all.

    >>> parse_program(["--Frame_Shift=2", "ark:-"], {"frame-shift": Option(integer, "")})
    ({'frame-shift': 2}, ['ark:-'])
    """
    end = arguments.index("--") if "--" in arguments else len(arguments)
    dashed = [argument for argument in arguments[:end] if argument.startswith("--")]
    if any(_split(argument)[0].lower() == "help" for argument in dashed):
        return {"help": True}, []
    count = next((i for i, argument in enumerate(arguments[:end]) if not argument.startswith("--")), end)
    configs = [path or "" for name, path in map(_split, dashed) if name.lower() == "config"]
    settings = [line for path in configs for line in _program_config(path)] + arguments[:count]
    values = dict(_convert(options, *_split(setting), setting) for setting in settings)
    return values, arguments[count:end] + arguments[end + 1 :]


def parse_script(arguments: list[str], options: Options) -> tuple[dict[str, Any], list[str]]:
    """Return the options that are set and the other arguments, as Kaldi's `parse_options.sh` does."""
    configured: list[tuple[str, Any]] = []
    typed, rest = [], list(arguments)
    while rest and (rest[0].startswith("--") or rest[0] == "-h"):
        if rest[0] in ("--help", "-h"):
            return {"help": True}, []
        if "=" in rest[0] or len(rest) < 2:
            raise ValueError(f"options to scripts have the form '--name value', not {rest[0]!r}")
        option, value, *rest = rest
        if option == "--config":
            configured += _script_config(value, options)
        typed.append(_convert(options, option[2:], value, f"{option} {value}"))
    return dict(configured + typed), rest
