"""A server on a loopback socket, in this process."""

import contextlib
import threading
from types import SimpleNamespace

import httpx
import openai

from microengine import EngineConfig
from microengine.api.serving import ServingEngine
from microengine.cli.serve import listen
from microengine.server.app import create_app
from microengine.server.options import ServeOptions
from microengine.server.running import Server

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"model": "tiny", "temperature": 0}

_SMALL_ENGINE = {"max_model_len": 128, "max_num_batched_tokens": 16}


@contextlib.contextmanager
def serving(model, engine=None, **options):
    """Serves `model` as "tiny". `engine` holds the engine's options; the rest are the server's."""
    config = EngineConfig(model=str(model), **_SMALL_ENGINE | (engine or {}))
    with (
        contextlib.closing(ServingEngine(config)) as served,
        listen(ServeOptions(port=0)) as listener,
    ):
        app = create_app(served, "tiny", ServeOptions(**options))
        server = Server(app, served, ServeOptions(**options))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()

        host, port = listener.getsockname()
        url = f"http://{host}:{port}"
        with (
            httpx.Client(base_url=url) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
        ):
            yield SimpleNamespace(
                core=served.core,
                internals=served.internals,
                address=(host, port),
                http=http,
                client=client,
                uvicorn=server,
                loop_thread=thread,
            )
        server.should_exit = True
        thread.join()
