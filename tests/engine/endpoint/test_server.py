"""Keys, routes, failures and the life of a connection."""

import asyncio
import logging
import resource
import socket
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from rlctl.engine.endpoint.server import Endpoint
from rlctl.engine.endpoint.types import ApiError
from tests.support.scripted_backend import HANG, HELLO, ScriptedBackend, says


@pytest.fixture(autouse=True)
def nothing_is_logged(capsys):
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    loggers = [logging.getLogger("aiohttp"), logging.getLogger("asyncio")]
    for logger in loggers:
        logger.addHandler(handler)
    yield
    for logger in loggers:
        logger.removeHandler(handler)
    assert (records, capsys.readouterr().err) == ([], "")


def ask(client, **fields):
    return client.chat.completions.create(model="m", messages=HELLO, **fields)


async def test_the_endpoint_listens_only_on_loopback(endpoint):
    port = urlsplit(endpoint.base_url).port
    addresses = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [address.ip for address in addresses if address.port == port] == ["127.0.0.1"]


async def test_a_port_that_is_taken_raises_oserror(endpoint):
    with pytest.raises(OSError, match="in use"):
        async with Endpoint("other", port=urlsplit(endpoint.base_url).port):
            pass


async def test_the_one_model_is_listed_and_answers_to_any_name(client):
    assert [model.id async for model in client.models.list()] == ["policy"]
    assert (await client.models.retrieve("org/other")).id == "policy"


async def test_a_key_picks_its_backend_until_it_ends(endpoint, client, backend):
    other = ScriptedBackend()
    other_client = client.with_options(api_key="chosen")
    with endpoint.open_key(other, key="chosen"):
        await ask(other_client)
    for request in (ask(other_client), other_client.models.list()):
        with pytest.raises(openai.AuthenticationError) as refused:
            await request
        assert refused.value.code == "invalid_api_key"
    assert (len(other.requests), other.refusals, backend.requests) == (1, [], [])


async def test_a_key_that_ends_cancels_its_calls_and_no_others(endpoint, client, backend):
    other = ScriptedBackend()
    other.script, backend.script = [[HANG]], [[HANG]]
    bystander = asyncio.create_task(ask(client))
    with endpoint.open_key(other) as key:
        call = asyncio.create_task(ask(client.with_options(api_key=key)))
        await other.hanging.wait()
        await backend.hanging.wait()
    with pytest.raises(openai.AuthenticationError):
        await call
    assert (other.closed.is_set(), other.refusals, backend.closed.is_set()) == (True, [], False)
    bystander.cancel()


async def test_a_key_that_ends_breaks_off_its_stream_with_an_error(endpoint, client):
    other = ScriptedBackend()
    other.script = [[says("a", finish=None), HANG]]
    with endpoint.open_key(other) as key:
        stream = await ask(client.with_options(api_key=key), stream=True)
    with pytest.raises(openai.APIError) as broken:
        async for _ in stream:
            pass
    assert (broken.value.code, other.closed.is_set()) == ("invalid_api_key", True)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_disconnects_closes_the_backends_iterator(client, backend, stream):
    backend.script = [[says("a", finish=None), HANG]]
    call = asyncio.create_task(ask(client, stream=stream))
    await backend.hanging.wait()
    if stream:
        await (await call).close()
    call.cancel()
    await asyncio.wait_for(backend.closed.wait(), 30)
    assert backend.refusals == []


@pytest.mark.parametrize("stream", [False, True])
async def test_a_refusal_by_the_backend_is_an_http_error_and_is_noted(client, backend, stream):
    refusal = ApiError("Too many calls.", param="messages", code="too_many_calls")
    backend.script = [[refusal]]
    with pytest.raises(openai.BadRequestError) as refused:
        await ask(client, stream=stream)
    assert refused.value.body == {
        "message": "Too many calls.",
        "type": "invalid_request_error",
        "param": "messages",
        "code": "too_many_calls",
    }
    assert backend.refusals == [refusal]


@pytest.mark.parametrize(
    "steps", [[KeyError("\ud800")], [ConnectionError("\ud800")], [asyncio.CancelledError()], []]
)
async def test_a_backend_that_fails_gives_a_500_that_is_not_retried(client, backend, steps):
    backend.script = [steps]
    with pytest.raises(openai.InternalServerError) as failed:
        await ask(client)
    assert failed.value.type == "server_error"
    assert (len(backend.requests), [error.status for error in backend.refusals]) == (1, [500])


async def test_the_clients_retry_is_marked(client, backend, monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0)
    backend.script = [[ApiError("Busy.", status=503)]]
    await ask(client)
    assert [request.is_retry for request in backend.requests] == [False, True]


async def test_a_wrong_path_or_method_gets_openais_error_body(http, backend):
    for method, path, status in (("POST", "embeddings", 404), ("GET", "/", 404), ("GET", "responses", 405)):
        response = await http.request(method, path)
        assert response.status == status
        assert (await response.json())["error"].keys() == {"message", "type", "param", "code"}
    assert [error.status for error in backend.refusals] == [404, 404, 405]


async def test_bytes_that_are_not_http_get_a_400(endpoint):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(endpoint.base_url).port)
    writer.write(b"GET / HTTP/1.1\r\nno colon\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()


async def test_a_thousand_clients_connect_while_the_event_loop_is_busy(endpoint):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    address = ("127.0.0.1", urlsplit(endpoint.base_url).port)
    clients = []
    try:
        # Nothing is accepted during this loop, so a connection past the backlog would time out.
        for _ in range(1000):
            clients.append(socket.create_connection(address, timeout=10))
        clients[-1].sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b" 401 " in await asyncio.to_thread(clients[-1].recv, 100)
    finally:
        for client in clients:
            client.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
