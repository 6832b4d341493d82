import pytest

from fedloom.experiment import listing
from fedloom.testing import AlgorithmSuite


class TestBuiltIn(AlgorithmSuite):
    @pytest.fixture(autouse=True, params=[each["name"] for each in listing.algorithms()])
    def each_algorithm(self, request):
        self.algorithm = request.param
        if request.param == "fedsel":
            self.settings, self.batch_norm = {"set": {"reports": 9}, "join": 0.75}, False
