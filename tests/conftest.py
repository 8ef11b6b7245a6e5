import pytest

from tests.reference import REFERENCES


@pytest.fixture(params=REFERENCES, scope="module")
def reference(request):
    """Each penalty in turn, with its float64 formulas."""
    return REFERENCES[request.param]
