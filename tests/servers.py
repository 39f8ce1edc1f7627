"""Servers on loopback: one for files that can misbehave, a stand-in for the Hub, and S3."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    """Serves ``server.files``. ``server.faults`` gives what goes wrong with each request for bytes.

    ``server.refusals`` gives a status and headers to answer any request with, or None.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    slow = False

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", cut=False, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.close_connection = cut
        if self.command == "HEAD":
            return
        body = body[: len(body) // 2] if cut else body
        self.server.sent.append(len(body))
        step = len(body) // (8 if self.slow else 1) + 1
        for start in range(0, len(body), step):
            time.sleep(0.08 * self.slow)
            self.wfile.write(body[start : start + step])

    def do_GET(self):
        self.server.encodings.add((bool(self.headers["Range"]), self.headers["Accept-Encoding"]))
        with contextlib.suppress(ConnectionError):
            if (refusal := next(self.server.refusals, None)) is not None:
                return self.answer(refusal[0], **refusal[1])
            self.route(unquote(urlsplit(self.path).path)[1:])

    do_HEAD = do_GET

    def route(self, name):
        server = self.server
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.answer(401)
        if (body := server.files.get(name)) is None:
            return self.answer(404)
        tag, fault = hashlib.sha256(body).hexdigest(), None
        if self.command == "GET":
            server.requests.append(name)
            fault = next(server.faults, None)
        if fault == "busy":
            return self.answer(503)
        if fault == "stall":
            time.sleep(1)
        headers = {"ETag": f'"{tag}"', **server.headers}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span and server.ranges:
            start, stop = int(span[1]), min(int(span[2]) + 1, len(body))
            start, stop = (start + 1, stop + 1) if fault == "shifted" else (start, stop)
            stop = min(stop, start + 1000) if fault == "capped" else stop
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
            body = body[start : stop - (fault == "short")]
        if fault == "other version":
            body, headers["ETag"] = bytes(len(body)), '"other"'
        if fault == "not ready":
            return self.answer(202, bytes(len(body)))
        self.slow = fault == "slow"
        return self.answer(206 if span and server.ranges else 200, body, fault == "cut", **headers)


class Hub(Handler):
    """The routes and fields that ``huggingface_hub`` uses. ``server.commits`` has (card, files)."""

    def route(self, name):
        server = self.server
        api = re.fullmatch(r"api/datasets/me/data(?:/(revision|tree)/([^/]+)/?(.*))?", name)
        download = re.fullmatch(r"datasets/me/data/resolve/([^/]+)/(.+)", name)
        revision = (api[2] or "main") if api else download and download[1]
        sha = server.branches.get(revision, revision)
        if sha not in server.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound" if api else "RepoNotFound")
        card, files = server.commits[sha]
        if download:
            server.files[name] = files[download[2]]
            return super().route(name)
        entries = [{"type": "file", "path": k, "size": len(v), "oid": k} for k, v in files.items()]
        if api[1] != "tree":  # As in a large repository, the siblings are not all the files.
            siblings = [{"rfilename": each["path"], "size": each["size"]} for each in entries[:2]]
            body = {"id": "me/data", "sha": sha, "cardData": card, "siblings": siblings}
            return self.answer(200, json.dumps(body).encode())
        query = parse_qs(urlsplit(self.path).query)
        assert query["recursive"] == ["true"]
        entries = [each for each in entries if each["path"].startswith(os.path.join(api[3], ""))]
        stop = int(query.get("cursor", [0])[0]) + 3
        link = f'<{server.url}{urlsplit(self.path).path}?recursive=true&cursor={stop}>; rel="next"'
        more = {"Link": link} if stop < len(entries) else {}
        return self.answer(200, json.dumps(entries[stop - 3 : stop]).encode(), **more)


@contextlib.contextmanager
def serving(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    vars(server).update(files={}, requests=[], faults=iter(()), ranges=True, token=None)
    vars(server).update(headers={}, refusals=iter(()), sent=[], encodings=set())
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


KEY, SECRET = "dummy-key-id", "dummy-secret-value"


@contextlib.contextmanager
def s3_server(folder):
    """The options for SeaweedFS if `weed` is on the path, and else for moto. It has a bucket "data"."""
    import s3fs

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with contextlib.ExitStack() as stack:
        port = (_seaweed if shutil.which("weed") else _moto)(stack, folder)
        options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET}
        system, deadline = (
            s3fs.S3FileSystem(**options, skip_instance_cache=True),
            time.monotonic() + 90,
        )
        while True:
            try:
                socket.create_connection(("127.0.0.1", port)).close()
                system.makedirs("data", exist_ok=True)
                system.pipe("data/ready", b"1")
                break
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        yield options, system


def _moto(stack, folder):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    stack.callback(server.stop)
    return server.get_host_and_port()[1]


def _seaweed(stack, folder):
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += [
        f"-s3.config={folder / 's3.json'}",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=30",
    ]
    command += [
        "-s3.port.iceberg=0",
        "-master.raftHashicorp",
        "-master.electionTimeout=1s",
        "-master.telemetry=false",
    ]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    log = stack.enter_context(open(folder / "log", "w"))  # noqa: SIM115
    process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=folder))
    stack.callback(process.kill)
    return ports[0]


def quiet_ray(home):
    """The environment in which Ray stays on loopback.

    Even with usage reporting off, it asks the clouds' metadata addresses where it is running, unless
    the home folder has a cluster's configuration; and a cluster reports that reporting is off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # No URL, so no request.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Its address is then 127.0.0.1, with no probe.
        "AWS_EC2_METADATA_DISABLED": "true",
    }
