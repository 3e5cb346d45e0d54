"""Libraries that were written for the array API standard, run unchanged on Tarry's tensors."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import assert_same, sample

pytestmark = pytest.mark.peers

EXTRAS = {
    "apply_where": lambda extra, x: extra.apply_where(x > 0, x, lambda a: 1 / a, fill_value=0.0),
    "at": lambda extra, x: extra.at(x)[x > 1].set(9.0, copy=True),
    "atleast_nd": lambda extra, x: extra.atleast_nd(x, ndim=4),
    "cov": lambda extra, x: extra.cov(x),
    "create_diagonal": lambda extra, x: extra.create_diagonal(x[0, :], offset=1),
    "isclose": lambda extra, x: extra.isclose(x, x * 1.1, atol=0.25),
    "kron": lambda extra, x: extra.kron(x, x),
    "nan_to_num": lambda extra, x: extra.nan_to_num(x + float("inf")),
    "nunique": lambda extra, x: extra.nunique(x),
    "one_hot": lambda extra, x: extra.one_hot(x.argmax(1), 5, dtype=x.dtype),
    "pad": lambda extra, x: extra.pad(x, 2, constant_values=1),
    "setdiff1d": lambda extra, x: extra.setdiff1d(x[0, :], x[1, :]),
    "sinc": lambda extra, x: extra.sinc(x / 3),
}

# scikit-learn needs SCIPY_ARRAY_API to be set before SciPy is first imported.
ESTIMATORS = """
import numpy as np, sklearn, tarry as ty
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

rng = np.random.default_rng(0)
labels = rng.integers(0, 3, 90)
points = rng.normal(size=(90, 5)) + labels[:, None] * [1.0, -2.0, 0.0, 0.5, 0.0]
for make, method in [
    (LinearDiscriminantAnalysis, "predict_proba"),
    (lambda: PCA(2, svd_solver="full"), "transform"),
    (lambda: Ridge(solver="svd"), "predict"),
]:
    expected = getattr(make().fit(points, labels), method)(points)
    with sklearn.config_context(array_api_dispatch=True):
        x, y = ty.asarray(points), ty.asarray(labels)
        found = getattr(make().fit(x, y), method)(x)
    assert isinstance(found, ty.Tensor)
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-9, atol=1e-12)
"""


@pytest.mark.parametrize("name", EXTRAS)
def test_array_api_extra(name):
    import array_api_extra

    values = sample((4, 5))
    found = EXTRAS[name](array_api_extra, ty.asarray(values))
    assert_same(found, np.asarray(EXTRAS[name](array_api_extra, values)), tolerance=1e-14)


def test_scikit_learn():
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", ESTIMATORS], env=environment, check=True)
