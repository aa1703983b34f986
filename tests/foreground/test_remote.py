"""Models with `url`, and the files of workers."""

import json
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.waiting import free_port, wait_for


class Echo(BaseHTTPRequestHandler):
    """What a real server cannot show: all that it was sent."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        reply = json.dumps({"path": self.path, "headers": dict(self.headers), "body": body}).encode()
        self.send_response(401 if self.headers["Authorization"] == "Bearer wrong" else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def do_GET(self):
        """As a fork that shows what its slots hold, in chunks."""
        body = json.dumps([{"id": 0, "prompt": "secret", "tokens": [4711], "params": {"stop": ["secret"], "seed": 1}}])
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        self.wfile.write(f"{len(body):x}\r\n{body}\r\n0\r\n\r\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def echo():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        yield server
        server.shutdown()


def test_only_the_files_own_key_and_name_leave_the_machine(lab, echo):
    threading.Thread(target=echo.serve_forever).start()
    url = f"http://127.0.0.1:{echo.server_port}"
    for name in ("ours", "theirs", "wrong"):
        (lab.folder / f"{name}.key").write_text(name)
    lab.host('[defaults]\napi-key-file = "ours.key"\nport = 1\n[defaults.server]\nc = 1\n')
    lab.write(
        "far", f'url = "{url}/api/v1/"\napi-key-file = "theirs.key"\n[variants.cold]\ntemperature = 0\n', "org/x:1"
    )
    lab.write("plain", f'url = "{url}"\n', "")
    lab.write("refused", f'url = "{url}"\napi-key-file = "wrong.key"\n', "")
    lab.serve()
    private = {"Authorization": "Bearer ours", "x-api-key": "ours", "api-key": "ours", "Cookie": "ours"}

    def seen(path, body, **headers):
        status, text = lab.call(path, body, headers=private | headers)
        assert status == 200 and "ours" not in text, text
        return json.loads(text)

    sent = seen("/v1/chat/completions", {"model": "cold"})
    assert json.loads(sent["body"]) == {"model": "org/x:1", "temperature": 0}
    assert (sent["path"], sent["headers"]["Authorization"]) == ("/api/v1/chat/completions", "Bearer theirs")
    assert seen("/tokenize?model=far", "")["path"] == "/api/tokenize?model=org%2Fx%3A1"
    form = '--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n{}\r\n--b--\r\n'.format
    assert seen("/v1/audio", form("far"), **{"Content-Type": "multipart/form-data; boundary=b"})["body"] == form(
        "org/x:1"
    )
    assert seen("/v1/embeddings", '{"model":  "plain"}')["body"] == '{"model":  "plain"}'
    assert lab.complete("plain")[0] == lab.complete("far")[0] == 401
    status, text = lab.complete("refused", headers=private)
    assert status == 502 and "refuses our key" in text
    assert lab.status("far")["state"] == "remote" and "theirs" not in lab.llamad("status", "--json").stdout
    assert "nothing to start" in lab.llamad("start", "far").stderr


def test_only_paths_and_fields_that_are_known_to_hold_no_conversation_pass(lab, echo):
    threading.Thread(target=echo.serve_forever).start()
    lab.write("far", f'url = "http://127.0.0.1:{echo.server_port}"\n', "")
    lab.serve()
    for path in ("/slots", "//slots/", "/v1/slots", "/upstream/far/%73lots"):
        assert lab.call(path) == (200, '[{"id": 0, "params": {"seed": 1}}]')
    for path in ("/slots/list", "/v1/stream?conv_id=1", "/v1/stream/1.js", "/v1/responses/1", "/v1/chat/completions"):
        assert lab.call(path)[0] == 403
    assert lab.call("/v1/streams/lookup", {})[0] == lab.call("/v1/responses", {}, "DELETE")[0] == 403
    lab.host("allow-changes = true\n")
    wait_for(lambda: lab.call("/slots/list")[0] == 200)
    assert "secret" not in lab.call("/slots")[1]


def test_a_certificate_is_checked(lab, echo):
    key, certificate = lab.root / "key.pem", lab.root / "cert.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    echo.socket = context.wrap_socket(echo.socket, server_side=True)
    threading.Thread(target=echo.serve_forever).start()
    lab.env["SSL_CERT_FILE"] = str(certificate)
    for name, host in (("named", "localhost"), ("other", "127.0.0.1")):
        lab.write(name, f'url = "https://{host}:{echo.server_port}/v1"\n', "")
    lab.serve()
    assert lab.complete("named")[0] == 200
    status, text = lab.complete("other")
    assert status == 502 and "CERTIFICATE_VERIFY_FAILED" in text


def test_an_outage_a_loop_and_a_move_under_load(lab):
    lab.model("real")
    lab.model("moving")
    here = f'url = "http://127.0.0.1:{lab.port}/v1"\n'
    lab.write("down", f'url = "http://127.0.0.1:{free_port()}"\n', "")
    lab.write("ping", here, "pong")
    lab.write("pong", here, "ping")
    lab.serve()
    status, text = lab.complete("down")
    assert status == 502 and "down is served by http://127.0.0.1:" in text and "Connection refused" in text
    status, text = lab.complete("ping")
    assert status == 508 and "leads back to it" in text

    def until_moved():
        while '"model":"real"' not in (reply := lab.complete("moving", 20))[1]:
            assert reply[0] == 200, reply

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(until_moved) for _ in range(3)]
        wait_for(lambda: lab.status("moving")["pid"])
        lab.write("moving", here, "real")
        for client in clients:
            client.result(60)
    wait_for(lambda: lab.status("moving")["state"] == "remote")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('url = "http://user:secret@host/v1"', "with no password"),
        ('url = "host:9930"', "a base URL such as"),
        ('url = "http://h"\ngpu = 0', "`gpu` does not apply to a model with `url`"),
        ('role = "worker"', '"model" or "rpc-worker"'),
        ('role = "rpc-worker"', "a worker needs a `port`"),
        ('role = "rpc-worker"\nport = 1\nhost = "0.0.0.0"', "anyone could run code in this worker"),
        ('role = "rpc-worker"\nport = 1\nhost = "0.0.0.0"\nallow-from = "10.0.0.2"', "only systemd can enforce"),
        ('role = "rpc-worker"\nport = 1\nallow-from = "10.0.0.2/24"', "an IPv4 address, a network"),
        ('role = "rpc-worker"\nport = 1\napi-key-file = "k"', "takes no keys"),
        ('model = "m"\nrpc = ["host"]', "a host and a port"),
        ('model = "m"\n[server]\nrpc = "a:1,b:2"', "-DGGML_RPC=ON"),
        ('model = "m"\nallow-from = "10.0.0.2"', "is for a worker"),
    ],
)
def test_a_bad_file_says_why(pit, text, message):
    pit.write("m", text, "")
    done = pit.check()
    assert done.returncode == 1 and message in done.stdout and "secret" not in done.stdout
