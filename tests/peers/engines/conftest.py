import pytest

import servers


@pytest.fixture(scope="session")
def folder():
    return servers.download()


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("ROLLYARD_ADMIN_KEY", servers.ADMIN_KEY)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
