"""Optional packages."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into one line with the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}, which comes with stoker's '{extra}' extra: "
            f"run pip install '.[{extra}]' in the stoker checkout, or add [{extra}] to the wheel or URL "
            "that you installed",
            name=error.name,
        ) from None
