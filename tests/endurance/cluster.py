"""A real Kubernetes control plane, and stand-ins for the kubelet and kube-proxy."""

import base64
import contextlib
import itertools
import json
import os
import random
import re
import secrets
import select
import socket
import socketserver
import ssl
import subprocess
import threading
import time
import urllib.request

import trustme

from tests.e2e.servers import HTTP, KVRELAY, wait_for
from tests.endurance.network import SWITCH, add_host

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm")
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
PORT = 6443


class Cluster:
    def __init__(self, folder):
        self.folder, self._processes, self._token = folder, {}, secrets.token_hex()
        authority = trustme.CA(key_type=trustme.KeyType.RSA)
        identity = authority.issue_cert(SWITCH, key_type=trustme.KeyType.RSA)
        authority.cert_pem.write_to_path(folder / "ca.crt")
        identity.cert_chain_pems[0].write_to_path(folder / "api.crt")
        identity.private_key_pem.write_to_path(folder / "api.key")
        (folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        server = {"server": f"https://{SWITCH}:{PORT}", "certificate-authority": "ca.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        trust = ssl.create_default_context(cafile=folder / "ca.crt")
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )

    def start(self):
        self._run("etcd", "--data-dir=etcd", "--listen-client-urls=http://127.0.0.1:2379",
                  "--advertise-client-urls=http://127.0.0.1:2379")  # fmt: skip
        self.start_api_server()
        controllers = "--controllers=deployment,replicaset,endpointslice,serviceaccount"
        self._run("kube-controller-manager", "--kubeconfig=config", "--leader-elect=false",
                  "--secure-port=0", controllers)  # fmt: skip
        self.api("/api/v1/nodes", {"metadata": {"name": "node"}})

    def start_api_server(self):
        flags = f"""--etcd-servers=http://127.0.0.1:2379 --bind-address={SWITCH}
            --advertise-address={SWITCH} --secure-port={PORT} --cert-dir=. --tls-cert-file=api.crt
            --tls-private-key-file=api.key --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-account-key-file=api.key --service-account-signing-key-file=api.key
            --service-account-issuer=test --service-cluster-ip-range=10.96.0.0/24"""
        self._run("kube-apiserver", *flags.split())

        def ready():
            with contextlib.suppress(OSError):
                return self.api("/api/v1/namespaces/kube-system")

        wait_for(ready, timeout_s=180)

    def stop(self, *names):
        for name in names or list(self._processes):
            (process := self._processes.pop(name)).kill()
            process.wait()

    def kubectl(self, *arguments):
        flags = [f"--kubeconfig={self.folder}/config", f"--cache-dir={self.folder}/cache"]
        command = ["kubectl", *flags, "--namespace=kvrelay", *map(str, arguments)]
        return subprocess.check_output(command, text=True, env=clean_environment())

    def helm(self, *arguments):
        command = ["helm", f"--kubeconfig={self.folder}/config", *map(str, arguments)]
        environment = clean_environment() | {"HOME": str(self.folder)}
        return subprocess.check_output(command, text=True, env=environment)

    def api(self, path, body=None, method=None):
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        request = urllib.request.Request(
            f"https://{SWITCH}:{PORT}{path}",
            body and json.dumps(body).encode(),
            {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"},
            method=method,
        )
        with self._opener.open(request, timeout=20) as response:
            return json.load(response)

    def _run(self, *command):
        with (self.folder / f"{command[0]}.log").open("a") as log:
            self._processes[command[0]] = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, env=clean_environment()
            )


def clean_environment():
    """Only PATH, so that no proxy, cluster or setting of this machine leaks into a child."""
    return {"PATH": os.environ["PATH"]}


class Pod:
    """A server process, with the arguments, environment, probe, token and preStop of a manifest."""

    def __init__(self, cluster, manifest, number):
        self.name, spec = manifest["metadata"]["name"], manifest["spec"]
        self.path, self._cluster = f"/api/v1/namespaces/kvrelay/pods/{self.name}", cluster
        (self._container,), (namespace, self.host) = spec["containers"], add_host(number)
        self.log, self._ready, self._term_at = cluster.folder / f"{self.name}.log", None, None
        self._grace_s = spec["terminationGracePeriodSeconds"]
        (account := cluster.folder / self.name).mkdir()
        if any(mount["mountPath"] == ACCOUNT for mount in self._container["volumeMounts"]):
            owner = f"/api/v1/namespaces/kvrelay/serviceaccounts/{spec['serviceAccountName']}"
            token = cluster.api(f"{owner}/token", {"spec": {}})["status"]["token"]
            (account / "token").write_text(token)
            (account / "ca.crt").write_text((cluster.folder / "ca.crt").read_text())
        environment = self._environment()
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], argument)
            for argument in self._container["args"]
        ]
        script = f'mkdir -p {ACCOUNT} && mount --bind {account} {ACCOUNT} && exec "$@"'
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                ["ip", "netns", "exec", namespace, "sh", "-c", script, "-", KVRELAY, *arguments],
                env=environment,
                stdout=subprocess.DEVNULL,
                stderr=log,
            )

    def sync(self, manifest):
        if manifest["metadata"].get("deletionTimestamp"):
            pause_s = self._container["lifecycle"]["preStop"]["sleep"]["seconds"]
            self._term_at = self._term_at or time.monotonic() + pause_s
            assert time.monotonic() < self._term_at - pause_s + self._grace_s, "it had to be killed"
            if time.monotonic() > self._term_at:
                self.process.terminate()
        if self.process.poll() is not None:
            assert self._term_at and self.process.returncode == 0, self.log.read_text()
            self._cluster.api(f"{self.path}?gracePeriodSeconds=0", method="DELETE")
        elif (ready := self._probe()) != self._ready:
            status = {"phase": "Running", "podIP": self.host, "podIPs": [{"ip": self.host}]}
            status["conditions"] = [{"type": "Ready", "status": str(ready)}]
            self._cluster.api(f"{self.path}/status", {"status": status}, "PATCH")
            self._ready = ready

    def _probe(self):
        probe = self._container["readinessProbe"]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
        try:
            HTTP.open(
                f"http://{self.host}:{ports[probe['port']]}{probe['path']}", timeout=5
            ).close()
        except OSError:
            return False
        return True

    def _environment(self):
        values = {"KUBERNETES_SERVICE_HOST": SWITCH, "KUBERNETES_SERVICE_PORT": str(PORT)}
        for source in self._container["envFrom"]:
            ((kind, reference),) = source.items()
            path = f"/api/v1/namespaces/kvrelay/{kind.removesuffix('Ref').lower()}s"
            for name, value in self._cluster.api(f"{path}/{reference['name']}")["data"].items():
                values[name] = base64.b64decode(value).decode() if kind == "secretRef" else value
        for variable in self._container.get("env", []):
            assert variable["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.namespace"
            values[variable["name"]] = "kvrelay"
        return clean_environment() | values


def run_kubelet(cluster, pods, done: threading.Event):
    numbers = itertools.count(1)
    while not done.wait(0.5):
        with contextlib.suppress(OSError):  # The API server is down.
            for manifest in cluster.api("/api/v1/namespaces/kvrelay/pods")["items"]:
                name = manifest["metadata"]["name"]
                if "nodeName" not in manifest["spec"]:
                    binding = {"metadata": {"name": name}, "target": {"name": "node"}}
                    cluster.api(f"/api/v1/namespaces/kvrelay/pods/{name}/binding", binding)
                elif name not in pods:
                    pods[name] = Pod(cluster, manifest, next(numbers))
                else:
                    pods[name].sync(manifest)


@contextlib.contextmanager
def service_proxy(endpoints):
    """Like a ClusterIP: a new connection goes to a ready endpoint, and an old one is never cut."""

    def relay(caller, *_):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(random.choice(endpoints)) as pod,
        ):
            other = {caller: pod, pod: caller}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
