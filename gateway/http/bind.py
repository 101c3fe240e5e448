"""Where the gateway listens."""

import errno
import ipaddress
import socket

from kvgate.gateway.errors import StartError

BACKLOG = 2048

_CAUSES = {
    errno.EADDRINUSE: "the port is in use. Stop what holds it, or choose another with --port",
    errno.EACCES: "this user may not use the port. Choose one above 1023 with --port",
    errno.EADDRNOTAVAIL: "the address is not one of this machine's. Check --host",
}


def is_loopback(host: str) -> bool:
    """False for a name: only an address can be judged."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def resolve(host: str) -> str:
    """Its address, in IPv4 if it has one. Raises StartError."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise StartError(f"--host {host!r} is neither an address nor a name that resolves") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listen(address: str, port: int) -> socket.socket:
    """Raises StartError."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    both = address == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((address, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        raise StartError(f"cannot listen on {address} port {port}: {_CAUSES.get(error.errno or 0, error)}") from None


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
