"""The grammar of a place in an scp: `path:offset[rows,columns]`, of which only the path is needed.

It is plain Python that Numba can compile. Commands call it for each line, and start without NumPy; an index
runs it in a kernel over a whole list.
"""

from typing import Any

ROWS_PAST_END = 3  # How far a range may overshoot, since Kaldi allows for the rounding of segment times.
EXPECTED = "'path', 'path:offset' or a range such as 'path:offset[0:9]' or 'path:offset[0:9,0:12]'"


def split_place(data: Any, start: int, end: int) -> tuple[int, int, int, int, int, int]:
    """Split the bytes `data[start:end]`, from the right. The path's end is -1 if they are malformed.

    Return the path's end, the offset, the first and last row, and the first and last column. Each is -1 if
    it is not given.

    >>> split_place(b"a.ark:12[:,3:7]", 0, 15)
    (5, 12, -1, -1, 3, 7)
    """
    first_row = last_row = first_column = last_column = -1
    in_range = start < end and data[end - 1] == 93  # "]"
    at, numbers = end - in_range, 0
    while True:
        stop, number, unit = at, 0, 1
        while at > start and 48 <= data[at - 1] <= 57:
            at -= 1
            number, unit = number + unit * (data[at] - 48), unit * 10
        mark = data[at - 1] if at > start else 0
        if not in_range and (mark != 58 or at == stop):  # ":"
            return stop if stop > start else -1, -1, first_row, last_row, first_column, last_column
        if stop - at > 18 or at <= start + 1:
            break
        if not in_range:
            return at - 1, number, first_row, last_row, first_column, last_column
        number, numbers = number if at < stop else -1, numbers + 1
        if numbers % 2 and mark == 58:
            first_column, last_column, last_row = first_row, last_row, number
        elif numbers % 2 or number > last_row or (number < 0) != (last_row < 0):
            break
        elif mark == 91 or (mark == 44 and numbers == 2):  # "[" or ","
            first_row, in_range = number, mark == 44
        else:
            break
        at -= 1
    return -1, -1, -1, -1, -1, -1


def range_fits(rows: Any, columns: Any, first_row: Any, last_row: Any, last_column: Any) -> Any:
    """Tell whether a range, or each of an array of them, suits a matrix. Both its ends are included."""
    return (first_row < rows) & (last_row < rows + ROWS_PAST_END) & (last_column < columns)
