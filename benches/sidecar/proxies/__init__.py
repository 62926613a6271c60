"""The proxies, each configured for the same job and to be as fast as it can."""

from .base import Proxy
from .envoy import Envoy
from .haproxy import HAProxy
from .nginx import Nginx
from .pointsman import Pointsman

__all__ = ["PROXIES", "Proxy"]

PROXIES: dict[str, Proxy] = {
    "envoy": Envoy(),
    "envoy-h2": Envoy(multiplex=True),
    "haproxy": HAProxy(),
    "haproxy-h2": HAProxy(multiplex=True),
    "nginx": Nginx(),
    "pointsman": Pointsman(),
}
