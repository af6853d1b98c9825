"""Listen on an address, and serve a model there until the process is stopped."""

import socket
import ssl
from collections.abc import Callable, Iterable
from pathlib import Path

import uvicorn

from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike
from scope_flwr.imports import load_torch
from scope_flwr.serving.guard import check_token, is_loopback
from scope_flwr.serving.limits import Limits


def serve(
    folder: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    certificate: PathLike | None = None,
    key: PathLike | None = None,
    limits: Limits | None = None,
    device: str = "auto",
    model: PathLike | None = None,
    code: PathLike | Iterable[PathLike] | None = None,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """Serve a model and its page until Ctrl-C or SIGTERM, then finish the requests in progress.

    Args:
        folder: A folder that `scope-flwr adapt` wrote, or any run or export.
        host: The address to listen on. Any but loopback needs `token` and `certificate`.
        port: The port to listen on, or 0 for any free one.
        token: What callers must send as `Authorization: Bearer TOKEN`.
        certificate: A PEM file with the server's TLS certificate.
        key: A PEM file with its private key, unless `certificate` holds that too.
        limits: The sizes beyond which a request is refused.
        device: "auto", "cpu" or "cuda".
        model: Where the backbone is, if it has moved.
        code: The Python files of the model's own components, as in `scope_flwr.load`.
        on_ready: Called with the page's address once the model is loaded.

    Raises:
        ScopeError: if the address would be unsafe or is taken, or the model cannot be opened.
    """
    check_token(token)
    if not is_loopback(host) and not (token and certificate):
        raise ScopeError(
            f"Other machines can reach {host or 'every address'}, so the server needs a token and "
            "TLS there. Give --token-file, --certificate and --key."
        )
    _check_certificate(certificate, key)
    with _bound(host, port) as listener:
        load_torch()
        from scope_flwr.serving.app import make_app

        app = make_app(folder, token=token, limits=limits, device=device, model=model, code=code)
        config = uvicorn.Config(
            app,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            access_log=False,  # A request's address may hold a file's name, and so a patient's.
            log_level="warning",
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=15,
        )
        listener.listen(config.backlog)
        if on_ready:
            name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
            name = f"[{name}]" if ":" in name else name
            on_ready(f"{'https' if certificate else 'http'}://{name}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])


def _check_certificate(certificate: PathLike | None, key: PathLike | None) -> None:
    if key and not certificate:
        raise ScopeError("--key needs --certificate.")
    if certificate:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(Path(certificate), key, password="")
        except OSError as error:
            raise ScopeError(
                f"{certificate} and {key or 'the key in it'} must be a certificate and its "
                f"unencrypted private key, in PEM: {error.strerror}."
            ) from None


def _bound(host: str, port: int) -> socket.socket:
    """Take the port before the model is loaded, so that a taken one is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's algorithm, and its wait of 40 ms, only if the protocol is named.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        reason = getattr(error, "strerror", None) or error
        raise ScopeError(
            f"The server cannot listen on {host}, port {port}: {reason}. "
            "Choose another --port or --host."
        ) from None
    return listener
