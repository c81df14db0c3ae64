import numpy as np
import pytest
from scipy.special import log_softmax

from pagedmoe.common.progress import no_progress
from pagedmoe.serve import LLM
from support import optimiser
from support.serving import SETTINGS, running_server, write_chat_model
from support.stepping import Stepper, load


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="session")
def llm(chat_model):
    """With the server's programs, which take thousands of steps and so repay the optimiser."""
    llm = LLM(chat_model, **SETTINGS)
    with optimiser.turned_on():
        llm._engine.executor.warm_up(no_progress, rehearse=False)
    return llm


@pytest.fixture(scope="session")
def engine(llm):
    return llm._engine


@pytest.fixture(scope="session")
def server(chat_model, tmp_path_factory):
    flags = {"served_model_name": "tiny,org/alias", "max_queued_requests": 256, "max_body_size": "1MiB"}
    log = tmp_path_factory.mktemp("server") / "log"
    flags |= {"model": chat_model, "allowed_origins": "http://page"}
    with running_server(log, own_programs=True, **flags, **SETTINGS) as server:
        server.compiled_at_start = server.compilations()
        yield server
        assert "Traceback" not in log.read_text()


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture(scope="session")
def reference(chat_model):
    """The log-probabilities after each of up to 128 tokens, from one pass with no engine and no paging."""
    model = load(chat_model)
    return lambda tokens: log_softmax(Stepper(model, 128).feed(tokens, bucket=128).astype(np.float64), axis=1)
