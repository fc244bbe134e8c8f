"""A stand-in for the Hub on loopback, with as much of its API as the real clients need here.

It is also its own Xet storage server. `Hub.environment` points every client at it.
"""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import xet

WRITE_TOKEN, READ_TOKEN = "hf_writeSecret123", "hf_readSecret456"
LARGE = ".parquet", ".safetensors"  # These go through Xet or LFS.


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.xorbs = {}  # A client remembers which chunks it has uploaded, so these always stay.
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.repos, self.private, self.blobs = {}, {}, {}
        self.requests, self.uploads, self.commits, self.commit_sizes = [], [], 0, []
        self.uploads_allowed = self.commits_allowed = 10**6
        self.refusal = self.bad_card = None

    def refuse(self, requests, status, message="no", code=None):
        """Give this answer to every request whose `METHOD /path` contains the pattern."""
        self.refusal = requests, status, message, code

    def add(self, repo, folder):
        paths = filter(Path.is_file, folder.rglob("*"))
        self.repos[repo] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}
        self.private[repo] = False

    def environment(self, home):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "0",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": WRITE_TOKEN,
            "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
            "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": self.url,
            "HF_XET_XORB_COMPRESSION_POLICY": "none",
            "HF_XET_TELEMETRY_ENABLED": "0",
            "NO_PROXY": "127.0.0.1",
        }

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
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.server.requests.append(request)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.refusal and re.search(self.server.refusal[0], request):
            _, status, message, code = self.server.refusal
            headers = {"X_Error_Message": message} | ({"X_Error_Code": code} if code else {})
            return self.reply({"error": message}, status, **headers)
        repo = r"([^/]+/[^/]+?)"
        for pattern, action, writes in [
            (r"/api/repos/create", self.create, True),
            (r"/api/validate-yaml", self.validate, False),
            (rf"/api/(?:datasets|models)/{repo}/preupload/main", self.preupload, True),
            (rf"(?:/datasets)?/{repo}\.git/info/lfs/objects/batch", self.lfs_batch, True),
            (r"/blobs/(\w+)", self.put_blob, False),
            (rf"/api/(?:datasets|models)/{repo}/xet-write-token/\w+", self.xet_token, True),
            (rf"/api/(?:datasets|models)/{repo}/xet-read-token/\w+", self.xet_token, False),
            (r"/v1/xorbs/default/(\w+)", self.put_xorb, False),
            (r"/(?:v1/)?shards", self.put_shard, False),
            (r"/v1/reconstructions/(\w+)", self.reconstruction, False),
            (r"/packed/(\w+)", self.packed, False),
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

    def validate(self):
        if self.server.bad_card and self.server.bad_card in json.loads(self.body)["content"]:
            return self.reply({"errors": [{"message": "Unknown license"}]}, 400)
        return self.reply({})

    def preupload(self, repo):
        def mode(path):
            return "lfs" if path.endswith(LARGE) else "regular"

        paths = [file["path"] for file in json.loads(self.body)["files"]]
        files = [{"path": p, "uploadMode": mode(p), "shouldIgnore": False} for p in paths]
        self.reply({"files": files})

    def lfs_batch(self, repo):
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

    def xet_token(self, repo):
        url, expiry = self.server.url, int(time.time()) + 3600
        headers = {"X_Xet_Cas_Url": url, "X_Xet_Access_Token": "xet"}
        body = {"casUrl": url, "accessToken": "xet", "exp": expiry}
        self.reply(body, X_Xet_Token_Expiration=expiry, **headers)

    def put_xorb(self, name):
        self.server.xorbs[name] = self.body
        self.reply({"was_inserted": True})

    def put_shard(self):
        for data in xet.files_in(self.body, self.server.xorbs):
            self.server.blobs[hashlib.sha256(data).hexdigest()] = data
        self.reply({"result": 1})

    def reconstruction(self, oid):
        data = self.server.blobs[oid]
        if int(re.search(r"\d+", self.headers.get("Range", "0"))[0]) >= len(data):
            return self.reply({}, 416)
        return self.reply(xet.reconstruction(data, oid, f"{self.server.url}/packed/{oid}"))

    def packed(self, oid):
        self.reply(b"".join(xet.pack(self.server.blobs[oid])), 206)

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
        oid = hashlib.sha256(data).hexdigest()
        headers = {"ETag": f'"{oid}"', "X_Repo_Commit": sha}
        if name.endswith(LARGE):
            self.server.blobs[oid] = data
            kind = "datasets" if self.path.startswith("/datasets/") else "models"
            route = f"{self.server.url}/api/{kind}/{repo}/xet-read-token/{sha}"
            headers |= {"X_Xet_Hash": oid, "X_Xet_Refresh_Route": route}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(data[int(span[1]) : int(span[2] or len(data)) + 1], 206, **headers)
        return self.reply(data, **headers)
