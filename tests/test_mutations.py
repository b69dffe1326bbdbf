import pytest

from tests.mutations import MUTATIONS, ROOT


@pytest.mark.parametrize("name", MUTATIONS)
def test_each_mutation_still_fits_the_source(name):
    mutation = MUTATIONS[name]
    assert (ROOT / mutation.file).read_text("utf-8").count(mutation.right) == 1
    assert (ROOT / "tests" / mutation.tests).exists()
