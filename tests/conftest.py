import pytest
from programs import serve, write_documented_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_documented_model(tmp_path_factory.mktemp("models") / "ranker")


@pytest.fixture(scope="session", params=["sparch-server", "sparch-server-simulated"])
def server(model, request):
    with serve("--model", model, program=request.param) as running:
        yield running
