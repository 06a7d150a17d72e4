"""A mock hub on loopback, which serves datasets through the three requests that huggingface_hub makes."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/datasets/(\w+/\w+)(?:/revision/(.+))?")
_TREE = re.compile(r"/api/datasets/(\w+/\w+)/tree/(\w+)")
_FILE = re.compile(r"/datasets/(\w+/\w+)/resolve/(\w+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.tokens, self.downloads = {}, {}, {}, []
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repository, files, branch="main"):
        files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
        files[".gitattributes"] = b"*.parquet filter=lfs"
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs.setdefault(repository, {}).update({branch: commit, commit: commit})
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        request = _INFO.fullmatch(path) or _TREE.fullmatch(path) or _FILE.fullmatch(path)
        if not request or request[1] not in hub.refs:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if request[1] in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[request[1]]}":
            return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        if not (commit := hub.refs[request[1]].get(request[2] or "main")):
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if request.re is _INFO:
            return self._send(200, json.dumps({"id": request[1], "sha": commit}).encode(), {})
        if request.re is _TREE:
            tree = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files
            ]
            return self._send(200, json.dumps(tree).encode(), {})
        if self.command == "GET":
            hub.downloads.append(request[3])
        return self._send(200, files[request[3]], {"X-Repo-Commit": commit, "ETag": f'"{ids[request[3]]}"'})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
