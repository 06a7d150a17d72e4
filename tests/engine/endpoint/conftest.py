import aiohttp
import openai
import pytest

from rlctl.engine.endpoint.server import Endpoint
from tests.support.scripted_backend import ScriptedBackend


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
async def endpoint():
    async with Endpoint("policy") as endpoint:
        yield endpoint


@pytest.fixture
async def key(endpoint, backend):
    with endpoint.open_key(backend) as key:
        yield key


@pytest.fixture
async def client(endpoint, key):
    """The real client, which validates each response and event against its own types."""
    # Loading the CA certificates would take most of each test's time, and the endpoint has no TLS.
    http_client = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False)
    async with openai.AsyncOpenAI(
        base_url=endpoint.base_url, api_key=key, http_client=http_client, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture
async def http(endpoint, key):
    """A plain HTTP client, for requests that the openai client does not send."""
    headers = {"Authorization": f"Bearer {key}"}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"{endpoint.base_url}/", headers=headers, connector=connector) as http:
        yield http
