from tests.shards.conftest import only_loopback, web  # noqa: F401
