"""Every public estimator's docstring has its parameters, a citation and an example that runs."""

import doctest
import inspect
import re

import pytest

import gpu_iforest
from gpu_iforest.detectors import METHODS
from gpu_iforest.estimators.base import BaseForest

PUBLIC = [name for name in gpu_iforest.__all__ if name.endswith(("Forest", "Ensemble"))]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_is_complete_and_its_example_runs(name):
    estimator = getattr(gpu_iforest, name)
    text = inspect.getdoc(estimator)
    parameters, references = text.split("Parameters\n")[1].split("References\n")
    listed = {word for line in re.findall(r"(?m)^\w[\w, ]*", parameters) for word in re.findall(r"\w+", line)}
    assert listed == set(inspect.signature(estimator).parameters)
    assert re.search(r'", .*\d{4}', references, re.DOTALL)
    results = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, name, None, 0))
    assert results.attempted and not results.failed


def test_every_kind_has_a_public_estimator():
    assert BaseForest.classes.keys() == METHODS.keys()
    assert {each.__name__ for each in BaseForest.classes.values()} <= set(PUBLIC)
