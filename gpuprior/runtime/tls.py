"""TLS for the clusters that we start, in which one broken connection does not break the others.

CPython can leave a failed call's error on OpenSSL's queue, which a thread's connections share.
The next one with nothing to read then raises it, and Dask drops that worker.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import distributed


def _leaving_no_error(call: Callable[..., Any]) -> Callable[..., Any]:
    def tidy(*args: Any, **options: Any) -> Any:
        try:
            return call(*args, **options)
        except ssl.SSLError:  # for these, CPython empties the queue
            raise
        except OSError:
            with suppress(ssl.SSLError):  # so we cause one
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")
            raise

    return tidy


class _Socket(ssl.SSLSocket):
    do_handshake = _leaving_no_error(ssl.SSLSocket.do_handshake)
    read = _leaving_no_error(ssl.SSLSocket.read)
    send = _leaving_no_error(ssl.SSLSocket.send)


def _on_our_sockets(args: dict[str, Any]) -> dict[str, Any]:
    args["ssl_context"].sslsocket_class = _Socket
    return args


class Security(distributed.Security):
    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _on_our_sockets(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _on_our_sockets(super().get_listen_args(role))
