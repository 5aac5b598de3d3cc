"""The numbers that the tar kernels and their callers share."""

# A member's row. START is its first header. The last four are places in `text`, which holds for each member
# its name (NAME to NAME_END), and then a link's target or the first bytes of a file (to TEXT_END).
SHARD, START, DATA, SIZE, NAME, DOT, NAME_END, TEXT_END = range(8)
LINK = -1  # The size of a hard link.
IGNORED = -1  # The dot of a member that belongs to no record.

# A tar's row: where its next member starts, how many bytes from there it takes to go on, and what came last.
POSITION, NEEDED, STATE = range(3)
IN_MEMBERS, AT_END, BAD_HEADER, BAD_EXTENSION, SPARSE = range(5)

MOST_EXTENSION_BYTES = 1 << 20
SMALL_BYTES, HEAD_BYTES = 1024, 128  # What is kept of a small file (all of it), and of a larger one.
