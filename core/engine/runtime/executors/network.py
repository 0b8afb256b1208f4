"""The network interface for the ranks' collectives."""

LOOPBACK = "127.0.0.1"


def interface_variables(backend: str, address: str) -> dict[str, str]:
    """What keeps collectives on the network interface that has this address."""
    import psutil

    return {
        f"{library.upper()}_SOCKET_IFNAME": interface
        for interface, addresses in psutil.net_if_addrs().items()
        if any(item.address == address for item in addresses)
        for library in ("gloo", backend)
    }
