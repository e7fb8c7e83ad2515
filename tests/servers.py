"""Stand-ins on loopback: a static file server, and the part of the Hub's API that push and `hf-hub:` use."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer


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


def hub_server(repos, faults=None):
    """`repos` maps a name to {"private": bool, "files": {name: bytes}}, and receives the uploads.

    `faults` maps the last part of a URL to a status, to "cut" for half the body, to "drop" for no answer, or to
    "stall" for none while the client waits.
    """
    faults = {} if faults is None else faults

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def reply(self, content, status=200, headers=()):
            fault = faults.get(self.path.partition("?")[0].rpartition("/")[2])
            if fault == "stall":
                self.rfile.read()
            if fault in ("drop", "stall"):
                return
            if isinstance(fault, int):
                content, status, headers = (
                    {"error": "Out of quota"},
                    fault,
                    {"X-Error-Message": "Out of quota"},
                )
            body = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in {
                "Content-Length": len(body),
                "X-Repo-Commit": "a" * 40,
                **dict(headers),
            }.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

        def do_POST(self):
            body, parts = self.rfile.read(int(self.headers["Content-Length"])), self.path.split("/")
            address = f"http://{self.headers['Host']}"
            if self.path == "/api/repos/create":
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                if name in repos:
                    return self.reply({"error": "exists"}, 409)
                repos[name] = {
                    "private": bool(asked.get("private") or asked.get("visibility") == "private"),
                    "files": {},
                }
                return self.reply({"url": f"{address}/{name}"})
            if "preupload" in parts:
                files = json.loads(body)["files"]
                return self.reply(
                    {
                        "files": [
                            file | {"uploadMode": "regular", "shouldIgnore": False}
                            for file in files
                        ]
                    }
                )
            if "commit" not in parts:
                return self.reply({})
            name = "/".join(parts[3:5])
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repos[name]["files"][line["value"]["path"]] = base64.b64decode(
                        line["value"]["content"]
                    )
                elif line["key"] == "deletedFile":
                    del repos[name]["files"][line["value"]["path"]]
            return self.reply(
                {"commitUrl": f"{address}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}
            )

        def do_GET(self):
            parts = self.path.partition("?")[0].split("/")
            if parts[-1] == "whoami-v2":
                role = "read" if self.headers["Authorization"].endswith("read") else "write"
                return self.reply({"name": "lab", "auth": {"accessToken": {"role": role}}})
            if parts[1] == "api":
                if (repo := repos.get(name := "/".join(parts[3:5]))) is None:
                    return self.reply({}, 404)
                siblings = [{"rfilename": file} for file in repo["files"]]
                return self.reply({"id": name, "private": repo["private"], "siblings": siblings})
            if (repo := repos.get("/".join(parts[1:3]))) is None:
                return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
            if (content := repo["files"].get(parts[-1])) is None:
                return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
            return self.reply(content, headers={"ETag": hashlib.sha1(content).hexdigest()})

        do_HEAD = do_GET

    return _serving(Handler)
