import pytest

from fedloom.experiment import listing
from fedloom.testing import AlgorithmSuite

pytestmark = pytest.mark.filterwarnings("ignore:The model has no BatchNorm")


class TestBuiltIn(AlgorithmSuite):
    @pytest.fixture(autouse=True, params=[each["name"] for each in listing.algorithms()])
    def each_algorithm(self, request):
        self.algorithm = request.param
