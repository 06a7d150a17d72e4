"""A server on loopback that speaks enough of W&B's protocol for its library to create and resume runs."""

import base64
import collections
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 2 + "01234567"


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = collections.defaultdict(dict)
        """The fields that the library last sent for each run, by id."""
        self.lines = collections.defaultdict(dict)
        self.paths, self.keys = [], set()
        self.status = self.stream_status = 200
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def history(self, id):
        """Return a run's rows, in the form of `rlctl metrics --json`."""
        rows = [json.loads(line) for _, line in sorted(self.lines[id].items())]
        return [{"step": row["_step"]} | {k: v for k, v in row.items() if k[0] != "_"} for row in rows]

    def handle_file_stream(self, id, body):
        chunk = body.get("files", {}).get("wandb-history.jsonl", {"content": [], "offset": 0})
        self.lines[id].update(enumerate(chunk["content"], chunk["offset"]))
        if summary := body.get("files", {}).get("wandb-summary.json"):
            self.runs[id]["summaryMetrics"] = summary["content"][-1]
        if "exitcode" in body:
            self.runs[id]["exitcode"] = body["exitcode"]
        return {"exitcode": None, "limits": {}}

    def handle_graphql(self, query, variables):
        if "upsertBucket" in query:
            run = self.runs[variables.get("name") or variables["id"]]
            run.update({name: value for name, value in variables.items() if value is not None})
            project = {"name": run["project"], "entity": {"name": run.get("entity") or "own"}}
            bucket = {"id": run["name"], "name": run["name"], "displayName": run.get("displayName")}
            return {"upsertBucket": {"bucket": bucket | {"project": project}}}
        if "RunResumeStatus" in query:
            if (id := variables["name"]) not in self.runs:
                return {"model": None}
            lines = [line for _, line in sorted(self.lines[id].items())]
            bucket = {"id": id, "name": id, "config": "{}", "wandbConfig": '{"t": {}}'}
            bucket["summaryMetrics"] = self.runs[id].get("summaryMetrics", "{}")
            bucket |= {"historyLineCount": len(lines), "historyTail": json.dumps(lines[-1:])}
            return {
                "model": {"bucket": bucket | {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]"}}
            }
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "own", "entity": "own", "username": "own", "teams": {"edges": []}}}
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, raw = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.paths.append(self.path)
        server.keys.add(base64.b64decode(self.headers.get("Authorization", "").partition(" ")[2]).decode())
        streams = self.path.endswith("/file_stream")
        status = max(server.status, server.stream_status) if streams else server.status
        response = {}
        if status == 200 and (streams or self.path == "/graphql"):
            body = json.loads(gzip.decompress(raw) if self.headers.get("Content-Encoding") else raw)
            if streams:
                response = server.handle_file_stream(self.path.split("/")[-2], body)
            else:
                response = {"data": server.handle_graphql(body["query"], body.get("variables") or {})}
        self.send_response(status)
        data = json.dumps(response).encode()
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass
