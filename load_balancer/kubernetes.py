"""Discovery from a Kubernetes Service's EndpointSlices, through the pod's service account."""

import json
import os
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from common.addresses import Address
from common.security.tls import client_context
from load_balancer.discovery import DiscoveryError

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PORT_NAME = "grpc"
WATCH_S = 10  # The API server ends each watch after this, so a longer silence is a dead link.
TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=WATCH_S + 5)
EXPIRED = 410  # HTTP Gone: the resourceVersion is too old


@dataclass(frozen=True)
class EndpointSlices:
    namespace: str
    service: str
    api_server: Address
    account: Path = ACCOUNT

    @classmethod
    def in_this_cluster(cls, name: str) -> "EndpointSlices":
        namespace, _, service = name.partition("/")
        if not (namespace and service) or "/" in service:
            raise ValueError(f"write k8s:namespace/service, not k8s:{name}")
        if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            raise ValueError("k8s: works only in a pod, where KUBERNETES_SERVICE_HOST is set")
        port = int(os.environ.get("KUBERNETES_SERVICE_PORT", 443))
        return cls(namespace, service, api_server=Address(host, port))

    async def watch(self) -> AsyncIterator[list[Address]]:
        try:
            connector = aiohttp.TCPConnector(ssl=client_context(self.account / "ca.crt"))
            async with aiohttp.ClientSession(
                connector=connector, timeout=TIMEOUT, read_bufsize=4 << 20
            ) as session:
                while True:
                    async for slices in self._list_and_watch(session):
                        yield self._addresses(slices)
        except (aiohttp.ClientError, OSError, ValueError, KeyError) as error:
            cause = str(error) or type(error).__name__
            raise DiscoveryError(f"the Kubernetes API at {self.api_server}: {cause}") from None

    async def _list_and_watch(self, session: aiohttp.ClientSession) -> AsyncIterator[Iterable[Any]]:
        """Yields all slices after each event. Ends when the resourceVersion has expired."""
        async with await self._get(session) as response:
            listed = await response.json()
        slices = {item["metadata"]["name"]: item for item in listed["items"] or ()}
        version = listed["metadata"]["resourceVersion"]
        yield slices.values()
        while True:
            query = {"watch": "1", "allowWatchBookmarks": "1", "timeoutSeconds": str(WATCH_S)}
            async with await self._get(session, **query, resourceVersion=version) as response:
                if response.status == EXPIRED:
                    return
                async for line in response.content:
                    event = json.loads(line)
                    kind, item = event["type"], event["object"]
                    if kind == "ERROR" and item.get("code") == EXPIRED:
                        return
                    if kind == "ERROR":
                        raise ValueError(item.get("message"))
                    version = item["metadata"]["resourceVersion"]
                    if kind == "DELETED":
                        slices.pop(item["metadata"]["name"], None)
                    elif kind != "BOOKMARK":
                        slices[item["metadata"]["name"]] = item
                    yield slices.values()

    async def _get(self, session: aiohttp.ClientSession, **query: str) -> aiohttp.ClientResponse:
        token = (self.account / "token").read_text().strip()  # The kubelet rotates it.
        response = await session.get(
            f"https://{self.api_server}/apis/discovery.k8s.io/v1"
            f"/namespaces/{self.namespace}/endpointslices",
            params={"labelSelector": f"kubernetes.io/service-name={self.service}", **query},
            headers={"Authorization": f"Bearer {token}"},
        )
        if response.status not in (200, EXPIRED):
            response.close()
            needs = ": the service account must list and watch endpointslices"
            raise ValueError(f"it answered {response.status}{needs * (response.status == 403)}")
        return response

    def _addresses(self, slices: Iterable[Any]) -> list[Address]:
        """The ready endpoints. If there are none, the terminating endpoints that still serve."""
        found: dict[tuple[bool, str], list[Address]] = {}
        for item in slices:
            ports = {port.get("name"): port.get("port") for port in item.get("ports") or ()}
            port = next(iter(ports.values())) if len(ports) == 1 else ports.get(PORT_NAME)
            if ports and not port:
                raise DiscoveryError(f"the Service {self.service} has no port named {PORT_NAME}")
            if not port:
                continue
            for endpoint in item.get("endpoints") or ():
                state = endpoint.get("conditions", {})
                leaving = bool(state.get("terminating"))
                if state.get("serving" if leaving else "ready", True):
                    group = found.setdefault((leaving, item["addressType"]), [])
                    group.append(Address(endpoint["addresses"][0], port))
        # Take one address family, so that a dual-stack node is listed only once.
        return found[min(found)] if found else []
