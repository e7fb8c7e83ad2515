"""Stand-ins on loopback: a static file server, and the part of the Hub's API that we use."""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

MAIN_COMMIT = "a" * 40


@contextmanager
def _serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def file_server(folder):
    return _serving(partial(SimpleHTTPRequestHandler, directory=folder))


def hub_server(repos, faults=None, requests=None):
    """`repos` maps a name to {"private": bool, "files": {name: bytes}}, and receives the uploads.

    `faults` maps the last part of a URL to what goes wrong there: a status, "cut" for half the
    body, "drop" for no answer, "stall" for none while the client waits, or a float for a delay in
    seconds. A list holds one fault for each of the next requests. `requests` receives each path.
    """
    faults = {} if faults is None else faults
    requests = [] if requests is None else requests
    return _serving(partial(_Hub, repos, faults, requests))


class _Hub(BaseHTTPRequestHandler):
    def __init__(self, repos, faults, requests, *args):
        self.repos = repos
        self.faults = faults
        self.requests = requests
        super().__init__(*args)

    def log_message(self, *args):
        pass

    @property
    def parts(self):
        return self.path.partition("?")[0].split("/")

    @property
    def address(self):
        return f"http://{self.headers['Host']}"

    def next_fault(self):
        fault = self.faults.get(self.parts[-1])
        if isinstance(fault, list):
            return fault.pop(0) if fault else None
        return fault

    def reply(self, content, status=200, headers=()):
        self.requests.append(self.path)
        fault = self.next_fault()
        if fault == "stall":
            self.rfile.read()
        if fault in ("drop", "stall"):
            return
        if isinstance(fault, float):
            time.sleep(fault)
        if isinstance(fault, int):
            status = fault
            content = {"error": "Out of quota"}
            headers = {"X-Error-Message": "Out of quota"}

        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        pinned = re.search("/resolve/([0-9a-f]{40})/", self.path)
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", pinned[1] if pinned else MAIN_COMMIT)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def create_repo(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        if self.headers["Authorization"].endswith("one_repo"):
            return self.reply({"error": "You may not create a repository"}, 403)
        if name in self.repos:
            return self.reply({"error": "exists"}, 409)
        private = bool(asked.get("private") or asked.get("visibility") == "private")
        self.repos[name] = {"private": private, "files": {}}
        return self.reply({"url": f"{self.address}/{name}"})

    def commit(self, name, body):
        files = self.repos[name]["files"]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        url = f"{self.address}/{name}/commit/{MAIN_COMMIT}"
        return self.reply({"commitUrl": url, "commitOid": MAIN_COMMIT})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            return self.create_repo(json.loads(body))
        if "preupload" in self.parts:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [file | mode for file in json.loads(body)["files"]]})
        if "commit" in self.parts:
            return self.commit("/".join(self.parts[3:5]), body)
        return self.reply({})

    def describe(self, name):
        if name not in self.repos:
            return self.reply({}, 404)
        repo = self.repos[name]
        siblings = [{"rfilename": file} for file in repo["files"]]
        return self.reply({"id": name, "private": repo["private"], "siblings": siblings})

    def send_file(self, name, file):
        if name not in self.repos:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        content = self.repos[name]["files"].get(file)
        if content is None:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        return self.reply(content, headers={"ETag": hashlib.sha1(content).hexdigest()})

    def do_GET(self):
        if self.parts[-1] == "whoami-v2":
            role = "read" if self.headers["Authorization"].endswith("read") else "write"
            return self.reply({"name": "lab", "auth": {"accessToken": {"role": role}}})
        if self.parts[1] == "api":
            return self.describe("/".join(self.parts[3:5]))
        return self.send_file("/".join(self.parts[1:3]), self.parts[-1])

    do_HEAD = do_GET
