"""As much of the Hugging Face hub as uploading and downloading a model needs, on loopback."""

import base64
import contextlib
import hashlib
import http.server
import json
import os
import re
import threading
import urllib.parse

HELD_AFTER = 12 * 10**6  # The bytes of a file that are sent while `flowing` is clear.


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[:HELD_AFTER])
            if data[HELD_AFTER:]:
                self.server.flowing.wait(100)
                self.wfile.write(data[HELD_AFTER:])

    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, path)
        name, verb, revision, file = match.groups() if match else [None] * 4
        commits = self.server.repositories.get(name)
        if not commits or "Authorization" not in self.headers:  # Every repository is private.
            return self.reply({}, 401, X_Error_Code="RepoNotFound")
        commit = [*commits][-1] if revision in (None, "main") else revision
        if (files := commits.get(commit)) is None:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        digests = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        if verb == "resolve":
            self.server.fetched.add(file)
            return self.reply(files[file], X_Repo_Commit=commit, ETag=digests[file])
        if verb == "tree":
            return self.reply(
                [dict(type="file", path=n, size=len(d), oid=digests[n]) for n, d in files.items()]
            )
        return self.reply(
            {"id": name, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        )

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        root = f"http://{self.headers['Host']}"
        if self.path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            self.server.repositories.setdefault(name, {"0" * 40: {}})
            return self.reply({"url": f"{root}/{name}"})
        if "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [each | how for each in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            name = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            added = [
                row["value"] for row in map(json.loads, body.splitlines()) if row["key"] == "file"
            ]
            commit, commits = hashlib.sha1(body).hexdigest(), self.server.repositories[name]
            new = {each["path"]: base64.b64decode(each["content"]) for each in added}
            commits[commit] = [*commits.values()][-1] | new
            return self.reply({"commitOid": commit, "commitUrl": f"{root}/{name}/commit/{commit}"})
        return self.reply({})


@contextlib.contextmanager
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.fetched = {}, set()
        server.flowing = threading.Event()
        server.flowing.set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def environment(server, cache):
    """The variables under which a command knows no hub but this one."""
    switches = [f"HF_HUB_DISABLE_{each}" for each in ("XET", "TELEMETRY", "UPDATE_CHECK")]
    own = dict(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_TOKEN="hf_stand_in")
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return others | own | dict.fromkeys(switches, "1") | {"HF_HOME": str(cache)}
