from importlib.util import find_spec

import pytest

from tests.support.clusters import ENVIRONMENT, Notebook


@pytest.fixture
def start_notebook(start_kernel):
    """Closing the kernel ends its whole process group, and so the workers."""
    if not find_spec("distributed"):
        pytest.skip("no Dask")

    def start(kind="simulated", **options):
        return Notebook(start_kernel(kind, ENVIRONMENT, preload=["distributed"]), **options)

    return start


@pytest.fixture
def notebook(start_notebook):
    return start_notebook()


@pytest.fixture(params=["simulated", "standin"])
def any_notebook(request, start_notebook):
    return start_notebook(request.param)
