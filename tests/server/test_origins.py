"""A web page cannot drive a server that has no key, unless its origin is allowed."""

import json

import pytest

from helpers import count_steps
from serving import GREEDY, serving

ASK = json.dumps({"prompt": "abc", "max_tokens": 2})
ALLOWED = "http://app.example"
FOREIGN = "http://other.example"


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), control_folder=str(tiny()), allowed_origins=[ALLOWED]) as server:
        yield server


def post(server, headers, path="/v1/completions"):
    """Posts as a page may without a preflight."""
    return server.http.post(path, content=ASK, headers={"Content-Type": "text/plain"} | headers)


def assert_forbidden(response):
    assert response.status_code == 403
    assert "--allowed-origins" in response.json()["error"]["message"]


def test_by_default_no_route_takes_a_post_from_a_page(tiny):
    with serving(tiny(), control_folder=str(tiny()), kv_role="kv_producer") as server:
        paths = [
            route.path for route in server.uvicorn.config.app.routes if "POST" in route.methods
        ]
        assert {"/v1/messages", "/pause", "/reload_weights"} < set(paths)
        for path in paths:
            assert_forbidden(server.http.post(path, headers={"Origin": FOREIGN}))
        assert_forbidden(post(server, {"Origin": FOREIGN}))
        assert not (server.internals.control.is_paused or server.internals.control.is_sleeping)
        assert count_steps(server.core) == 0


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": FOREIGN, "Sec-Fetch-Site": "cross-site"},
        {"Origin": "https://other.example", "Sec-Fetch-Site": "cross-site"},
        {"Origin": "null"},  # a sandboxed frame, or a file
        {"Origin": "null", "Sec-Fetch-Site": "same-origin"},
        {"Origin": ""},
        {"Origin": "http://[", "Host": "["},
        {"Origin": f"{ALLOWED}.other.example"},
        {"Origin": f"{ALLOWED}:81"},
        {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"},
        # After DNS rebinding, the page and the server have one name.
        {"Origin": "http://other.example:8000", "Host": "other.example:8000"},
        {"Origin": "http://localhost.other.example", "Host": "localhost.other.example"},
        {"Origin": "http://127.0.0.1.other.example", "Host": "127.0.0.1.other.example"},
        {"Origin": FOREIGN, "Host": "other.example", "Sec-Fetch-Site": "same-origin"},
    ],
    ids=str,
)
def test_pages_that_are_refused(server, headers):
    assert_forbidden(post(server, headers))


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": ALLOWED, "Sec-Fetch-Site": "cross-site"},
        # These come through a proxy, with or without a page of its own.
        {"Host": "llm.example"},
        {"Origin": "http://localhost:3000", "Host": "localhost:3000"},
        {"Origin": "http://[::1]:3000", "Host": "[::1]:3000"},
        {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"},
    ],
    ids=str,
)
def test_callers_that_are_served(server, headers):
    assert post(server, headers).json()["choices"]


def test_an_sdk_and_an_allowed_page_can_read_the_reply(server):
    assert server.client.completions.create(prompt="a", **GREEDY).choices
    assert post(server, {"Origin": ALLOWED}).headers["access-control-allow-origin"] == ALLOWED


@pytest.mark.parametrize("options", [{"allowed_origins": ["*"]}, {"api_key": "key"}], ids=str)
def test_any_page_may_call_with_a_wildcard_or_with_the_key(tiny, options):
    with serving(tiny(), **options) as server:
        assert post(server, {"Origin": FOREIGN, "x-api-key": "key"}).status_code == 200
        keyless = post(server, {"Origin": FOREIGN})
        assert keyless.status_code == (401 if "api_key" in options else 200)
