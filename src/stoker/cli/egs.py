"""`stoker egs`: Kaldi's egs commands, with Kaldi's option syntax, messages and exit statuses."""

import gc
import logging
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.cli.egs_commands import COMMANDS, LINKS, Command
from stoker.cli.egs_options import Option, Options, boolean, integer, parse_program, parse_script
from stoker.core.errors import StokerError
from stoker.io.publishing import exiting_on_signals

_NOTHING_DONE, _FAILED = 1, 255
_OF_SCRIPTS = {"config": Option(str, "file of options, one a line; the command line wins", passed=False)}
_OF_PROGRAMS = {
    **_OF_SCRIPTS,
    "print-args": Option(boolean, "echo the command line (true)", passed=False),
    "verbose": Option(integer, "1 or more logs details, and the origin of an error (0)", passed=False),
    "help": Option(boolean, "show this text", passed=False),
}

log = logging.getLogger("stoker")


def _overview() -> str:
    rows = {name: command.about for name, command in COMMANDS.items()}
    rows["link DIR"] = "Write these commands into DIR under Kaldi's names, to put first on PATH."
    lines = "\n".join(f"  {name:<11} {about}" for name, about in rows.items())
    return (
        "Usage: stoker egs COMMAND [--name=value ...] ARGUMENT ...\n\n"
        f"Kaldi's commands for plain and chain egs. Each has --help.\n\n{lines}\n"
    )


def _usage(name: str, command: Command, options: Options) -> str:
    lines = "\n".join(f"  --{key:<28} {option.help}" for key, option in options.items())
    syntax = "--name value" if command.script else "--name=value"
    tables = "" if command.script else "Tables are named as in ark:1.egs, scp:egs.scp or ark,t:- (text).\n"
    return f"Usage: {name} [{syntax} ...] {command.arguments}\n\n{command.about}\n{tables}\n{lines}\n"


class _KaldiFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def format(self, record: logging.LogRecord) -> str:
        level = record.levelname if record.levelno >= logging.WARNING else "LOG"
        return f"{level} ({self.name}) {super().format(record)}"


@contextmanager
def _as_process(name: str) -> Iterator[None]:
    """Log in Kaldi's manner, and turn a request to end into an exit that removes unfinished files."""
    handler, level = logging.StreamHandler(), log.level
    handler.setFormatter(_KaldiFormatter(name))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # No command multiplies matrices: start no threads.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)  # Importing Numba makes many objects and next to no garbage.
    try:
        with exiting_on_signals():
            yield
    finally:
        gc.freeze()  # Spares a last collection at exit.
        gc.set_threshold(*thresholds)
        log.removeHandler(handler)
        log.setLevel(level)


def _run(name: str, command: Command, kind: str | None, arguments: list[str]) -> int:
    options = {
        key: option for key, option in command.options.items() if option.only in (None, kind or option.only)
    }
    options |= _OF_SCRIPTS if command.script else _OF_PROGRAMS
    values, positional = (parse_script if command.script else parse_program)(arguments, options)
    if not values.get("help") and values.get("print-args", True):
        print(name, shlex.join(arguments), file=sys.stderr)
    if values.get("help") or not command.takes(len(positional)):
        sys.stderr.write(_usage(name, command, options))
        return 0 if values.get("help") else _NOTHING_DONE
    if values.get("verbose", 0) > 0:
        log.setLevel(logging.DEBUG)
    passed = {key.replace("-", "_"): value for key, value in values.items() if options[key].passed}
    log.debug("options: %s", passed)
    summary = command.run(*positional, kind=kind, **passed)
    log.info("read %d, wrote %d", summary.read, summary.written)
    return 0 if command.succeeded(summary) else _NOTHING_DONE


def _link(arguments: list[str]) -> int:
    from pathlib import Path

    from stoker.cli.egs_link import link

    if len(arguments) != 1 or arguments[0].startswith("-"):
        sys.stderr.write(_overview())
        return 0 if arguments in (["--help"], ["-h"]) else _NOTHING_DONE
    folder = Path(arguments[0]).absolute()
    link(folder)
    print(f"Wrote {len(LINKS)} commands. To use them:\n  export PATH={shlex.quote(str(folder))}:$PATH")
    return 0


def main(argv: list[str]) -> int:
    """Run `stoker egs` with these arguments, the first being a command's name or Kaldi's for it."""
    first, *arguments = argv or [""]
    if first in ("--help", "-h"):
        sys.stdout.write(_overview())
        return 0
    command, kind = LINKS.get(first) or (COMMANDS.get(first), None)
    if command is None and first != "link":
        sys.stderr.write((f"ERROR there is no command {first!r}\n" if first else "") + _overview())
        return _NOTHING_DONE
    name = first if kind else f"stoker egs {first}"
    with _as_process(name):
        try:
            return _run(name, command, kind, arguments) if command else _link(arguments)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except Exception as error:  # Status 1 would pass for "nothing written".
            foreseen = isinstance(error, StokerError | ValueError | OSError | ModuleNotFoundError)
            log.error("%s", error, exc_info=not foreseen or log.level == logging.DEBUG)
            return 1 if command and command.script else _FAILED
