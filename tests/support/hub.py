"""A stand-in for the Hub on loopback, with as much of its API as the real clients need here."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITE_TOKEN, READ_TOKEN = "hf_writeSecret123", "hf_readSecret456"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.blobs = {}, {}, {}
        self.requests, self.uploads, self.commits = 0, [], 0
        self.uploads_allowed = self.commits_allowed = 10**6
        self.refusals, self.commit_sizes = [], []
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def sha(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo].items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route(self):
        self.server.requests += 1
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        repo = r"([^/]+/[^/]+?)"
        for pattern, action, writes in [
            (r"/api/repos/create", self.create, True),
            (r"/api/validate-yaml", lambda: self.reply({}), False),
            (rf"/api/(?:datasets|models)/{repo}/preupload/main", self.preupload, True),
            (rf"(?:/datasets)?/{repo}\.git/info/lfs/objects/batch", self.lfs_batch, True),
            (r"/blobs/(\w+)", self.put_blob, False),
            (rf"/api/(?:datasets|models)/{repo}/commit/main", self.commit, True),
            (rf"/api/(?:datasets|models)/{repo}(?:/revision/\w+)?", self.info, False),
            (rf"/api/datasets/{repo}/tree/\w+/?(.*)", self.tree, False),
            (rf"/api/datasets/{repo}/paths-info/\w+", lambda _: self.reply([]), False),
            (rf"(?:/datasets)?/{repo}/resolve/(?:main|[0-9a-f]{{40}})/(.+)", self.resolve, False),
        ]:
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                token = self.headers.get("Authorization", "").removeprefix("Bearer ")
                if writes and token != WRITE_TOKEN:
                    # It echoes the token, as a careless proxy might.
                    return self.reply({"error": token}, 403 if token == READ_TOKEN else 401)
                if repo in pattern and match[1] not in self.server.repos:
                    return self.reply({}, 404, X_Error_Code="RepoNotFound")
                return action(*match.groups())
        return self.reply({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def create(self):
        asked = json.loads(self.body)
        repo = f"{asked['organization']}/{asked['name']}"
        status = 409 if repo in self.server.repos else 200
        self.server.repos.setdefault(repo, {".gitattributes": b""})
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.private.setdefault(repo, bool(private))
        self.reply({"url": f"{self.server.url}/datasets/{repo}"}, status)

    def preupload(self, repo):
        def mode(path):
            return "lfs" if path.endswith((".parquet", ".safetensors")) else "regular"

        paths = [file["path"] for file in json.loads(self.body)["files"]]
        files = [{"path": p, "uploadMode": mode(p), "shouldIgnore": False} for p in paths]
        self.reply({"files": files})

    def lfs_batch(self, repo):
        if self.server.refusals:
            status, reason = self.server.refusals.pop(0)
            return self.reply({"error": reason}, status)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.blobs:
                item["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def put_blob(self, oid):
        with self.server.lock:
            if len(self.server.uploads) >= self.server.uploads_allowed:
                return self.reply({"error": "broken"}, 400)
            self.server.uploads.append(oid)
            self.server.blobs[oid] = self.body
        return self.reply({})

    def commit(self, repo):
        if self.server.commits >= self.server.commits_allowed:
            return self.reply({"error": "broken"}, 400)
        files = self.server.repos[repo]
        self.server.commit_sizes.append(len(self.body.splitlines()) - 1)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        self.server.commits += 1
        sha = self.server.sha(repo)
        self.reply(
            {"commitOid": sha, "commitUrl": f"{self.server.url}/datasets/{repo}/commit/{sha}"}
        )

    def info(self, repo):
        siblings = [{"rfilename": name} for name in self.server.repos[repo]]
        private = self.server.private[repo]
        self.reply(
            {"id": repo, "sha": self.server.sha(repo), "siblings": siblings, "private": private}
        )

    def tree(self, repo, folder):
        entries, prefix = {}, folder + "/" if folder else ""
        for name, data in self.server.repos[repo].items():
            if name.startswith(prefix):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash:
                    entries[prefix + head] = {"type": "directory", "oid": "0" * 40}
                if not slash or "recursive=true" in self.path.lower():
                    oid = hashlib.sha1(data).hexdigest()
                    entries[name] = {"type": "file", "size": len(data), "oid": oid}
        if not entries:
            return self.reply({}, 404, X_Error_Code="EntryNotFound")
        return self.reply([{"path": name, **entry} for name, entry in entries.items()])

    def resolve(self, repo, name):
        data, sha = self.server.repos[repo].get(name), self.server.sha(repo)
        if data is None:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X_Repo_Commit": sha}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(data[int(span[1]) : int(span[2] or len(data)) + 1], 206, **headers)
        return self.reply(data, **headers)
