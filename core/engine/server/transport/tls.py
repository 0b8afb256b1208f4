"""HTTPS: the --ssl flags as a context, with the cause of any failure."""

import ssl
from pathlib import Path
from typing import NoReturn

from engine._errors import ConfigError
from engine._settings import flag_name
from engine.server.settings import ServerSettings


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        if path := getattr(settings, name):
            try:
                Path(path).open("rb").close()  # OpenSSL's error would not say which file it is.
            except OSError as error:
                raise ConfigError(
                    f"Cannot read {flag_name(name)} {path}: {error.strerror}."
                ) from error

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_cert_chain(context, settings.ssl_certfile, settings.ssl_keyfile)
    if settings.ssl_ca_certs:
        _load_certificates(context, "--ssl-ca-certs", settings.ssl_ca_certs)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    if settings.ssl_ciphers:
        try:
            context.set_ciphers(settings.ssl_ciphers)
        except ssl.SSLError as error:
            raise ConfigError(
                "--ssl-ciphers names no cipher that OpenSSL has. `openssl ciphers` lists them."
            ) from error
    return context


def _load_cert_chain(context: ssl.SSLContext, certfile: str, keyfile: str | None) -> None:
    key = f"--ssl-keyfile {keyfile}" if keyfile else f"--ssl-certfile {certfile}"

    def refuse_password() -> NoReturn:  # OpenSSL would wait for one on the terminal.
        raise ConfigError(f"The key in {key} has a password. Remove it with `openssl pkey`.")

    # On its own first, since a bad certificate and a bad key give the same error below.
    _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--ssl-certfile", certfile)
    try:
        context.load_cert_chain(certfile, keyfile, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"The key in {key} does not belong to the certificate in {certfile}"
        elif error.reason is None:
            problem = f"{key} holds no private key in PEM format"
        else:
            raise ConfigError(
                f"OpenSSL refuses --ssl-certfile {certfile} ({error.reason}). Issue a new one."
            ) from error
        raise ConfigError(f"{problem}. Give the certificate's key as --ssl-keyfile.") from error


def _load_certificates(context: ssl.SSLContext, flag: str, path: str) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError as error:
        raise ConfigError(
            f"{flag} {path} holds no certificate in PEM format. "
            "Name a file with the line -----BEGIN CERTIFICATE-----."
        ) from error
