import contextlib
import functools

import pytest

import services


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    """A server of each kind, started when it is first asked for, and shared."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def service(kind):
            folder = tmp_path_factory.mktemp(kind)
            if kind == "tls":
                return services.Valkey(stack, folder, tls=services.write_certificates(folder / "tls"))
            kinds = {"redis": services.Valkey, "cluster": services.Cluster, "sentinel": services.Sentinel}
            return (kinds | {"s3": services.S3})[kind](stack, folder)

        yield service


@pytest.fixture
def own_redis(cleanup, tmp_path):
    return services.Valkey(cleanup, tmp_path)


@pytest.fixture
def fleet(service):
    """The URL of an empty directory."""
    return service("redis").fresh_url()
