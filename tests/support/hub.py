"""A stand-in for the Hugging Face hub with one repository, org/repo: hub.py MODEL PORT"""

import json
import os
import shutil
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL, NAME, COMMIT, DIGEST = sys.argv[1], "model-Q8_0.gguf", "a" * 40, "b" * 64
SIZE = os.path.getsize(MODEL)
ROUTES = {
    "/manifests/": {"ggufFile": {"rfilename": NAME}},
    "/refs": {"branches": [{"name": "main", "targetCommit": COMMIT}]},
    "/tree/": [{"type": "file", "path": NAME, "size": SIZE, "lfs": {"oid": DIGEST, "size": SIZE}}],
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = next((json.dumps(reply).encode() for part, reply in ROUTES.items() if part in self.path), None)
        if not body and not self.path.endswith(NAME):
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(body) if body else SIZE))
        self.send_header("ETag", f'"{DIGEST}"')
        self.end_headers()
        if body:
            self.wfile.write(body)
        elif self.command == "GET":
            with open(MODEL, "rb") as file:
                shutil.copyfileobj(file, self.wfile)

    do_HEAD = do_GET


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
