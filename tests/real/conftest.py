import anthropic
import pytest

from serving import serving


@pytest.fixture(scope="class")
def server(request):
    """Serves the class's model with its defaults, but for a context that keeps the cache small."""
    options = {"max_model_len": 4096, "max_num_batched_tokens": None}
    with serving(request.cls.model, options) as server:
        url = str(server.http.base_url)
        server.claude = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        yield server
