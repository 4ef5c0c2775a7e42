import pytest
from support.serving import Server
from support.tiny import write_model


@pytest.fixture(scope="package")
def server(target, draft):
    with Server(
        target, "--draft", draft, "--draft=lookup", "--tree-nodes=4", "--served-name=any"
    ) as running:
        yield running


@pytest.fixture(scope="package")
def endless(tmp_path_factory):
    """A model whose answers go on until they are cancelled."""
    return write_model(tmp_path_factory.mktemp("endless"), max_position_embeddings=200_000)
