"""Damaged input for each parser of our own. It may be refused, but only with a message.

LLAMAD_FUZZ multiplies the number of cases, and LLAMAD_SEED gives others.
"""

import asyncio
import contextlib
import json
import os
import random
import subprocess

import tomli_w

from demo import downloads
from llamad.config.folder import HostConfig
from llamad.config.source import Source
from llamad.daemon.api.varlink import Service
from llamad.importers.exposure import Destination
from llamad.importers.read import read_setup
from llamad.importers.render import render
from llamad.llamacpp import drift, gguf
from llamad.llamacpp.arguments import carry, spell_all
from llamad.llamacpp.build import Build
from llamad.llamacpp.demand import read_demand
from llamad.llamacpp.help import parse_help
from llamad.llamacpp.requested import read_requested
from llamad.memory.placement import HOST, Need, place
from llamad.problems import Invalid
from tests.support import shapes
from tests.support.fixtures import config_of
from tests.support.hosts import CHECKOUT

PIECES = [bytes([byte]) for byte in b"\0\xff\x80\n\r\t \"'\\$`{}[]()<>|&;:,=#-*~%!/.09"]
PIECES += [b"\xff" * 8, b"\0" * 8, b"9" * 5000, b"null", b"${", b"$(", b"\\ud800", b"\xc2\xb2", b"2027-01-02", b"nan"]
SETUPS = [
    'D=~/m; A=(-m "$D/a.gguf" -c $((2*3)))\n'
    'f() { X=1 nice -n 1 llama-server "${A[@]}" --port $1 & }\n(cd /a; f ${P:-1})',
    "docker run -e A=1 -v /a:/m -p 1:8080 --gpus device=0 llama.cpp -m /m/a.gguf --api-key k --lora-scaled a 1",
    '[Service]\nUser=a\nEnvironment="A=1 2" CUDA_VISIBLE_DEVICES=0\nExecStart=llama-server -m %h/a $A --port ${A}\n',
    "[*]\nport = 1\nmodels-max = 1\n[org/a:Q4]\nc = 1\nload-on-startup = true\nstop-timeout = 1\n",
    "macros: {m: llama-server}\napiKeys: [k]\ngroups: {g: {persistent: true, members: [a]}}\nmodels:\n  a:\n"
    "    cmd: ${m} -m a\n    ttl: 1\n    aliases: [b]\n    filters: {stripParams: a, setParams: {a: [1, {b: 2}]}}\n",
    "services:\n  a:\n    image: llama.cpp\n    command: [-m, '${A:-/m/a}']\n"
    "    ports: [{published: 1, target: 8080}]\n"
    "    volumes: [./a:/m]\n    environment: {LLAMA_ARG_PORT: 8080}\n",
]


def damaged(samples, count):
    chance = random.Random(os.environ.get("LLAMAD_SEED", "1"))
    for _ in range(count * int(os.environ.get("LLAMAD_FUZZ", 1))):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 4)):
            at, start = chance.randrange(len(data) + 1), chance.randrange(len(data) + 1)
            piece = chance.choice(
                [chance.choice(PIECES), chance.randbytes(1), data[start : start + chance.randrange(20)]]
            )
            data[at : at + chance.choice([0, len(piece), len(piece), chance.randrange(8)])] = piece
        yield bytes(data)


def texts(samples, count):
    return (data.decode(errors="replace") for data in damaged([sample.encode() for sample in samples], count))


def test_a_gguf_header(tmp_path):
    shapes.dense(path := tmp_path / "m.gguf", 1, 256, 256, 4, 2)
    with path.open("r+b", buffering=0) as file:
        for data in damaged([file.read(1500)], 1000):
            os.pwrite(file.fileno(), data.ljust(3000)[:1500], 0)
            with contextlib.suppress(Invalid):
                header = gguf.read_header(str(path))
                demand = read_demand({}, {"model": [(header,)]}, None)
                assert place(Need("m", demand), {HOST: 1 << 34}).cards == []


def test_a_help_text():
    text = subprocess.run([downloads.conda_server(9222), "--help"], capture_output=True, text=True).stdout
    config = config_of("mlock = true\n[server]\nc = 1\nfa = true\nngl = 'all'\nnp = -1\not = ['a=CPU']\nno-webui = 1\n")
    lines = [
        line for line in text.splitlines() if any(word in line for word in ("-c,", "-fa,", "-n", "lock", "ui", "-ot"))
    ]
    for changed in texts(["\n".join(line[:70] for line in lines)], 300):
        build, problems = Build(parse_help(changed), reads_ini=True), []
        requested = read_requested(config, build, problems)
        drift.translate(requested, build, problems)
        ini, words = carry(spell_all(requested, build, lambda *given: given[-1], problems), build)
        assert ini or words or problems


def test_a_toml_file(tmp_path):
    samples = [path.read_text() for path in (CHECKOUT / "etc/examples").iterdir()]
    samples.append(
        'url = "http://[::1]:1/v1"\nrpc = ["a:1"]\nallow-from = "1.0.0.0/8"\nport = 1\nrole = "model"\ngpu = "0"'
    )
    samples.append(
        '[limits]\nram = "1G"\nmax-loaded = 1\n[gateway]\nlisten = ["[::]:1"]\nmax-wait = "1s"\n[defaults]\n'
    )
    for text in texts(samples, 1000):
        problems = config_of(text).problems + HostConfig.of(Source.parse(tmp_path / "llamad.toml", text)).problems
        assert all(problem.lines() for problem in problems)


def test_a_setup_to_import(tmp_path):
    for text in texts(SETUPS, 2000):
        with contextlib.suppress(Invalid):
            folder = render(read_setup(text, tmp_path / "setup", "/home/u"), Destination())
            assert all(tomli_w.dumps(table).encode() is not None for table in [*folder.models.values(), folder.host])


def test_calls_on_the_socket(tmp_path, caplog):
    class Api:
        async def start(self, peer, name: str, lines: int = 1):
            return {"name": name}

    async def talk():
        server = await Service("io.llamad", [Api().start]).listen(tmp_path / "s", 0o600)
        good = json.dumps({"method": "io.llamad.Start", "parameters": {"name": "a", "lines": 2}, "more": False})
        about = '{"method": "org.varlink.service.GetInterfaceDescription", "parameters": {"interface": "io.llamad"}}'
        for data in [*damaged([f"{good}\0{about}\0".encode()], 500), f"{good}\0".encode()]:
            reader, writer = await asyncio.open_unix_connection(tmp_path / "s")
            writer.write(data)
            writer.write_eof()
            replies = [json.loads(reply) for reply in (await reader.read()).split(b"\0")[:-1]]
            writer.close()
        server.close()
        return replies

    assert asyncio.run(talk()) == [{"parameters": {"name": "a"}}] and not caplog.records
