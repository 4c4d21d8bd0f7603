"""The checks that a quick run leaves out, so that it fits twenty minutes on two cores."""

import os

import pytest

THOROUGH = bool(os.environ.get("VLMCONV_THOROUGH"))
thorough = pytest.mark.skipif(not THOROUGH, reason="set VLMCONV_THOROUGH=1 for the slowest checks")
