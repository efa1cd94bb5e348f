"""A server on a loopback socket, in this process."""

import contextlib
import threading
from types import SimpleNamespace

import httpx
import openai
import uvicorn

from microengine import EngineConfig
from microengine.cli.serve import _listen
from microengine.engine.core import EngineCore
from microengine.engine.thread import Driver
from microengine.server.app import create_app
from microengine.server.options import ServeOptions

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"model": "tiny", "temperature": 0}


@contextlib.contextmanager
def serving(model, engine=None, **options):
    driver = Driver(
        EngineCore(
            EngineConfig(
                model=str(model),
                **{"max_model_len": 128, "max_num_batched_tokens": 16} | (engine or {}),
            )
        )
    )
    with _listen(ServeOptions(port=0)) as listener, contextlib.closing(driver):
        server = uvicorn.Server(
            uvicorn.Config(
                create_app(driver, "tiny", ServeOptions(**options)), loop="asyncio", log_config=None
            )
        )
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        address = listener.getsockname()
        url = f"http://127.0.0.1:{address[1]}"
        with (
            httpx.Client(base_url=url) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
        ):
            yield SimpleNamespace(core=driver.core, address=address, http=http, client=client)
        server.should_exit = True
        thread.join()
