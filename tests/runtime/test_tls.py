import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor

import distributed
import pytest

from gpuprior.runtime import cluster


def connected(security):
    """The scheduler's end of a connection, and a worker's."""
    server = security.get_listen_args("scheduler")["ssl_context"]
    client = security.get_connection_args("worker")["ssl_context"]
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as elsewhere:
        calling = elsewhere.submit(client.wrap_socket, socket.create_connection(listener.getsockname()))
        return server.wrap_socket(listener.accept()[0], server_side=True), calling.result()


def waits(connection):
    with pytest.raises((ssl.SSLWantReadError, ConnectionError)) as raised:
        connection.recv(1)
    return raised.type is ssl.SSLWantReadError


@pytest.mark.parametrize("end", [0, 1])
def test_a_broken_connection_leaves_the_others_whole(end):
    with cluster.connect("local", 1, 60) as started:
        security = started.client.submit(lambda: distributed.get_worker().security).result()
    broken, whole = connected(security), connected(security)
    whole[end].setblocking(False)
    assert waits(whole[end])
    broken[1 - end].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    broken[1 - end].close()  # as abruptly as when a process is killed
    with pytest.raises((ConnectionError, ssl.SSLEOFError)):
        broken[end].sendall(bytes(1 << 26))
    assert waits(whole[end])
