"""A calibration's digest is that of its file, so the bytes must stay those of the safetensors library."""

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as drawn

from vlmconv.quant.array_file import pack, unpack

ARRAYS = drawn.arrays(st.sampled_from(["f2", "f4", "f8", "i4", "i8"]), drawn.array_shapes(max_dims=2, max_side=4))


@given(st.dictionaries(st.text("ab/.01é", min_size=1), ARRAYS, min_size=1, max_size=6), st.text())
def test_the_bytes_are_the_librarys_and_read_back(tmp_path_factory, arrays, text):
    data = pack(arrays, {"index": text})
    assert data == safetensors.numpy.save(arrays, {"index": text})
    path = tmp_path_factory.getbasetemp() / "arrays"
    path.write_bytes(data)
    found, metadata = unpack(path)
    assert metadata == {"index": text} and found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
    path.write_bytes(data[:-1])
    with pytest.raises(ValueError):
        unpack(path)
