"""A stand-in for the Hugging Face hub, with the repositories org/repo and org/gated: hub.py FOLDER PORT

Files that begin with a dot steer it: .cut drops each reply after that many bytes, .hold keeps replies waiting, and
.damage changes a byte. It notes each request for a file in .log.
"""

import hashlib
import json
import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

FOLDER, TOKEN = Path(sys.argv[1]), "hf_right"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not (asked := re.match(r"(/api/models)?/org/(repo|gated)\b(?:/resolve/\w+/([^?]+))?", self.path)):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif asked[1]:
            files = [{"rfilename": str(path.relative_to(FOLDER))} for path in sorted(FOLDER.rglob("*.gguf"))]
            self.reply(200, {}, json.dumps({"id": f"org/{asked[2]}", "sha": "a" * 40, "siblings": files}).encode())
        elif asked[2] == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif self.command == "HEAD":
            body = (FOLDER / unquote(asked[3])).read_bytes()
            self.reply(200, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body, 0)
        else:
            self.send_file(FOLDER / unquote(asked[3]))

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def send_file(self, path):
        start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
        with (FOLDER / ".log").open("a") as log:
            print(path.name, start, file=log)
        while start and (FOLDER / ".hold").exists():
            time.sleep(0.05)
        body, cut = bytearray(path.read_bytes()[start : end + 1]), FOLDER / ".cut"
        body[-1] ^= (FOLDER / ".damage").exists()
        self.reply(206, {}, body, int(cut.read_text()) if cut.exists() else None)

    def log_message(self, *_):
        pass


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
