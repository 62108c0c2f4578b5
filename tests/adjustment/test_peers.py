import pytest

from benchmarks.peers import SOLVERS
from benchmarks.problems import make_problem, measure_max_error


@pytest.mark.parametrize("name", ["calibnet", "SciPy", "Ceres", "PoseLib loose"])
def test_every_benchmarked_solver_reaches_the_same_optimum(name):
    if name == "Ceres":
        pytest.importorskip("pycolmap")
    cameras = make_problem([1000, 3000])
    metres, degrees = measure_max_error(SOLVERS[name](cameras), SOLVERS["PoseLib"](cameras))
    assert metres < 1e-4
    assert degrees < 1e-3
