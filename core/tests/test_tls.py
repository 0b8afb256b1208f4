"""HTTPS on loopback, with certificates that the tests make."""

import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from engine import ConfigError
from engine.server.run import _http
from engine.server.settings import ServerSettings
from engine.server.state import ServerState
from engine.server.transport.listening import listen, url_of

pytestmark = pytest.mark.usefixtures("in_folder")
SERVER = {"ssl_certfile": "server.pem", "ssl_keyfile": "server.key"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    new += " -addext subjectAltName=IP:127.0.0.1"
    commands = [
        f"{new} -subj /CN={name} -out {name}.pem -keyout {name}.key"
        for name in ("server", "client", "stranger")
    ]
    commands += [
        "pkey -in server.key -aes128 -passout pass:word -out locked.key",
        "x509 -in server.pem -outform DER -out server.der",
    ]
    for command in commands:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    both = (folder / "server.pem").read_text() + (folder / "server.key").read_text()
    (folder / "windows.pem").write_text(both, encoding="utf-8-sig", newline="\r\n")
    return folder


@pytest.fixture
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@contextmanager
def serving(max_connections=100, **flags):
    settings, state = (
        ServerSettings(port=0, **flags),
        ServerState(max_connections=max_connections),
    )
    with listen(settings) as listener, _http(listener, settings, state):
        yield httpx.URL(url_of(listener, settings))


def health(url, identity=None):
    context = ssl.create_default_context(cafile="server.pem")
    if identity:
        context.load_cert_chain(f"{identity}.pem", f"{identity}.key")
    return httpx.get(url.join("/health"), verify=context, timeout=60, trust_env=False).status_code


@pytest.mark.parametrize("flags", [SERVER, {"ssl_certfile": "windows.pem"}])
def test_only_https_is_served(flags):
    with serving(**flags) as url:
        with pytest.raises(httpx.TransportError):
            health(url.copy_with(scheme="http"))
        assert (url.scheme, health(url)) == ("https", 503)


def test_a_client_needs_a_certificate_of_the_authority():
    with serving(**SERVER, ssl_ca_certs="client.pem", ssl_cert_reqs=2) as url:
        for identity in (None, "stranger"):
            with pytest.raises(httpx.TransportError):
                health(url, identity)
        assert health(url, "client") == 503


@pytest.mark.parametrize("shakes_hands", [False, True])
def test_silent_connections_give_way_to_a_request(shakes_hands):
    context = ssl.create_default_context(cafile="server.pem")
    with serving(max_connections=4, **SERVER) as url, ExitStack() as stack:
        silent = []
        for _ in range(8):
            peer = socket.create_connection((url.host, url.port), timeout=30)
            peer = context.wrap_socket(peer, server_hostname=url.host) if shakes_hands else peer
            silent.append(stack.enter_context(peer))
        assert health(url) == 503
        # Beneath TLS: the socket itself must be closed, though the peer does not answer.
        while socket.socket.recv(silent[0], 4096):
            pass


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ssl_keyfile": "none.key"}, "Cannot read --ssl-keyfile none.key: No such file"),
        ({"ssl_keyfile": "client.key"}, "client.key does not belong to the certificate"),
        ({"ssl_keyfile": "locked.key"}, "locked.key has a password"),
        ({"ssl_keyfile": None}, "server.pem holds no private key"),
        ({"ssl_certfile": "server.der"}, "--ssl-certfile server.der holds no certificate in PEM"),
        ({"ssl_certfile": "server.key"}, "--ssl-certfile server.key holds no certificate"),
        ({"ssl_certfile": None}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_certfile": ""}, "--ssl-certfile is empty"),
        ({"ssl_ca_certs": "client.key"}, "--ssl-ca-certs client.key holds no certificate"),
        ({"ssl_cert_reqs": 2}, "--ssl-cert-reqs needs --ssl-ca-certs"),
        ({"ssl_ciphers": "none-such"}, "--ssl-ciphers names no cipher"),
    ],
)
def test_a_bad_setup_fails_at_start_with_its_cause(flags, message):
    with pytest.raises(ConfigError, match=message), serving(**SERVER | flags):
        pass
