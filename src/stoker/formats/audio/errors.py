"""What can be wrong with a recording."""

AGAIN = "The file looks damaged or cut short; copy or write it again."


class AudioError(ValueError):
    """What is wrong with a recording. The caller knows its file, and raises a `FormatError`."""


def check_count(start: int, wanted: int, decoded: int) -> None:
    if decoded < wanted:
        raise AudioError(
            f"the audio ends after {start + decoded} samples, but its header promises at least "
            f"{start + wanted}. {AGAIN}"
        )
