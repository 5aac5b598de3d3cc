import numpy as np
import pytest

import stoker as st


def test_a_wrong_position_or_a_slice_says_what_to_do():
    source = st.from_arrays(x=np.arange(3))
    assert source[-3]["x"] == 0
    for position in (3, -4):
        with pytest.raises(IndexError, match=f"no record {position}; the source has 3"):
            source[position]
    with pytest.raises(TypeError, match="filter"):
        source[:2]
    assert len(source.filter(ids=source.ids[:2])) == 2
