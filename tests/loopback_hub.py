"""As much of the Hub's HTTP API as the real client needs to push a model and load it again."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from pathspec import GitIgnoreSpec

REPO = r"(?P<repo>[^/]+/[^/]+)"


class LoopbackHub(ThreadingHTTPServer):
    """`url` is its endpoint, and `files(repo)` what a repository holds, as a dict of bytes."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repo, commit) -> files
        self.branches = {}  # (repo, branch) -> commit
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def resolve(self, repo, revision="main"):
        commit = self.branches.get((repo, revision), revision)
        return commit if (repo, commit) in self.commits else None

    def files(self, repo, revision="main"):
        return self.commits[repo, self.resolve(repo, revision)]

    def commit(self, repo, files, branch="main", deleted=()):
        before = self.commits.get((repo, self.resolve(repo, branch)), {})
        before = {name: data for name, data in before.items() if name not in deleted}
        commit = hashlib.sha1(f"{id(self)} {repo} {len(self.commits)}".encode()).hexdigest()
        self.commits[repo, commit] = {**before, **files}
        self.branches[repo, branch] = commit
        return commit

    def add_folder(self, repo, folder, prefix=""):
        files = [file for file in folder.rglob("*") if file.is_file()]
        return self.commit(repo, {prefix + file.relative_to(folder).as_posix(): file.read_bytes() for file in files})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def route(self, pattern):
        match = re.fullmatch(pattern, urlparse(self.path).path)
        return match and {name: unquote(value or "") for name, value in match.groupdict().items()} | {"found": True}

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.route("/api/repos/create"):
            request = json.loads(body)
            repo = f"{request.get('organization') or 'user'}/{request['name']}"
            if not hub.resolve(repo):
                hub.commit(repo, {})
            self.reply({"url": f"{hub.url}/{repo}"})
        elif self.route("/api/validate-yaml"):
            self.reply({})
        elif found := self.route(f"/api/models/{REPO}/branch/(?P<branch>.+)"):
            hub.branches.setdefault((found["repo"], found["branch"]), hub.resolve(found["repo"]))
            self.reply({})
        elif found := self.route(f"/api/models/{REPO}/preupload/.+"):
            # As `upload_folder` documents it: the .gitignore of the commit applies, or else the repository's.
            request, hosted = json.loads(body), hub.files(found["repo"]).get(".gitignore", b"").decode()
            ignores = GitIgnoreSpec.from_lines(request.get("gitIgnore", hosted).splitlines()).match_file
            paths = [file["path"] for file in request["files"]]
            self.reply({"files": [{"path": p, "uploadMode": "regular", "shouldIgnore": ignores(p)} for p in paths]})
        elif found := self.route(f"/api/models/{REPO}/commit/(?P<branch>.+)"):
            lines = [json.loads(line) for line in body.splitlines()]
            files = {x["value"]["path"]: base64.b64decode(x["value"]["content"]) for x in lines if x["key"] == "file"}
            deleted = [x["value"]["path"] for x in lines if x["key"] == "deletedFile"]
            commit = hub.commit(found["repo"], files, found["branch"], deleted)
            self.reply({"commitOid": commit, "commitUrl": f"{hub.url}/{found['repo']}/commit/{commit}"})
        else:
            self.reply({"error": self.path}, 404)

    def do_GET(self):
        file = self.route(f"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
        tree = self.route(f"/api/models/{REPO}/tree/(?P<revision>[^/]+)(/(?P<path>.+))?")
        info = self.route(f"/api/models/{REPO}(/revision/(?P<revision>.+))?")
        found = file or tree or info
        if not found or not self.server.resolve(found["repo"]):
            return self.reply({"error": self.path}, 404, X_Error_Code="RepoNotFound")
        if not (commit := self.server.resolve(found["repo"], found["revision"] or "main")):
            return self.reply({"error": self.path}, 404, X_Error_Code="RevisionNotFound")
        files = self.server.commits[found["repo"], commit]
        if info:
            self.reply({"id": found["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        elif tree:
            listed = {name: data for name, data in files.items() if name.startswith(tree["path"])}
            self.reply([{"type": "file", "path": n, "size": len(d), "oid": digest(d)} for n, d in listed.items()])
        elif (data := files.get(file["path"])) is not None:
            self.reply(data, ETag=f'"{digest(data)}"', X_Repo_Commit=commit)
        else:
            self.reply({"error": self.path}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET


def digest(data):
    return hashlib.sha1(data).hexdigest()
