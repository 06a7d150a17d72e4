"""The environment variables that fsspec's backends read: settings, credentials, and rlctl's defaults."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

PRIVATE_DEFAULTS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "true",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}
"""Without these, a backend that finds no credentials asks a cloud's metadata address for some."""
SETTINGS = (
    *PRIVATE_DEFAULTS,
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_*", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE"),
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_*_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    *("AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE", "AWS_*_CHECKSUM_*"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT", "GCSFS_*", "STORAGE_EMULATOR_HOST"),
    *("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ANON", "AZURE_*CLIENT_ID", "AZURE_*TENANT_ID"),
    *("HADOOP_HOME", "HADOOP_CONF_DIR", "HADOOP_USER_NAME", "ARROW_LIBHDFS_DIR", "JAVA_HOME", "CLASSPATH"),
    *("KRB5CCNAME", "KRB5_CONFIG", "FSSPEC_CONFIG_DIR", "FSSPEC_*_ENDPOINT_URL", "FSSPEC_*_ANON"),
)
"""The variables that say where a store is, or where credentials are kept. None holds a secret."""
_AWS = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
)
_AZURE = (
    *("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_SAS_TOKEN"),
    *("AZURE_STORAGE_CLIENT_SECRET", "AZURE_CLIENT_SECRET"),
)
_CREDENTIALS = {"s3": _AWS, "s3a": _AWS, "az": _AZURE, "abfs": _AZURE, "abfss": _AZURE}
_ALIASES = {"s3a": "s3", "gs": "gcs", "gcs": "gs", "az": "abfs", "abfss": "abfs", "https": "http"}
"""A backend also reads the options that are given under the other name of its scheme."""
_lock = threading.Lock()
_callers: set[object] = set()
_added: set[str] = set()


@contextlib.contextmanager
def private_defaults() -> Iterator[None]:
    """Set the defaults while any thread is in the block. The user's own code does not inherit them."""
    caller = object()
    with _lock:
        _callers.add(caller)
        for name in PRIVATE_DEFAULTS.keys() - os.environ.keys():
            os.environ[name] = PRIVATE_DEFAULTS[name]
            _added.add(name)
    try:
        yield
    finally:
        with _lock:
            _callers.remove(caller)
            while _added and not _callers:
                del os.environ[_added.pop()]


def credential_names(schemes: Iterable[str]) -> list[str]:
    """Name the secrets of these schemes. `FSSPEC_SCHEME` holds a backend's options, as JSON."""
    names: list[str] = []
    for scheme in schemes:
        names += _CREDENTIALS.get(scheme, ())
        names += [f"FSSPEC_{name.upper()}" for name in (scheme, _ALIASES.get(scheme, scheme))]
    return list(dict.fromkeys(names))


def pick_secrets(names: Iterable[str], vault: Mapping[str, str]) -> dict[str, str]:
    """Return the named variables. `FSSPEC_SCHEME` also names each `FSSPEC_SCHEME_OPTION` but the settings."""
    wanted = set(names)
    prefixes = tuple(f"{name}_" for name in wanted if name.startswith("FSSPEC_"))

    def is_option(name: str) -> bool:
        return name.startswith(prefixes) and not any(fnmatchcase(name, pattern) for pattern in SETTINGS)

    return {name: value for name, value in vault.items() if name in wanted or is_option(name)}


@contextlib.contextmanager
def credentials_withheld(schemes: Iterable[str], named: Iterable[str]) -> Iterator[None]:
    """Keep the stores' credentials from the processes that start in the block, except those in `named`.

    An agent can show its variables to the model, and prompts are recorded as they are.
    """
    names = pick_secrets(credential_names(schemes), os.environ).keys() - set(named)
    withheld = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(withheld)
