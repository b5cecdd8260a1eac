"""sealed_seeds.py CORPORA STATE: first inputs for the targets of sealed.rs and study.rs."""

import contextlib
import hashlib
import io
import json
import shutil
import ssl
import struct
import sys
import tarfile
from pathlib import Path

import evidence
from cluster import ROOT

SAMPLES = ROOT.parent / "shared/samples/evidence"
BUNDLE = ROOT / "tests/sealed/data/bundle-1"
ZEROS = "00" * 32
RUN = {"task": 1, "signer": ZEROS}
PART = {"disk": {"blocks": 2, "hash": ZEROS}, "key": ZEROS}


def lines(*messages):
    return [json.dumps(message).encode() + b"\n" for message in messages]


def client_hello():
    said = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), said, False, "a").do_handshake()
    return said.read()


def server_hello():
    extensions = bytes.fromhex("002b0002 0304 00330024 001d0020") + bytes(range(32))
    body = b"\3\3" + bytes(32) + b"\x20" + bytes(32) + b"\x13\1\0\0\x2e" + extensions
    return struct.pack(">B2sHB3s", 22, b"\3\3", len(body) + 4, 2, len(body).to_bytes(3)) + body


def archive():
    out = io.BytesIO()
    kinds = {"note": tarfile.REGTYPE, "a": tarfile.DIRTYPE, "a/b": tarfile.SYMTYPE}
    with tarfile.open(fileobj=out, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, kind in (kinds | {"c" * 200: tarfile.REGTYPE}).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.size = kind, "..", int(kind == tarfile.REGTYPE)
            tar.addfile(entry, io.BytesIO(b"1"))
    return out.getvalue().rstrip(b"\0")


def reports(certificates):
    """Real ones too, where the samples are."""
    evidence.make_chip(certificates)
    table = [
        b"\1" * 16,
        struct.pack("<II", 48, len(vcek := (certificates / "vcek.der").read_bytes())),
    ]
    yield evidence.snp_report(certificates) + b"".join(table) + bytes(24) + vcek
    yield from (evidence.tdx_quote(), evidence.sgx_quote())
    if SAMPLES.is_dir():
        for name in ("snp/vcek_milan.der", "dcap/tdx_quote_collateral.json"):
            shutil.copy(SAMPLES / name, certificates)
        yield bytes.fromhex((SAMPLES / "snp/report_milan.hex").read_text())
        yield from (
            (SAMPLES / "dcap" / n).read_bytes() for n in ("tdx_quote", "tdx_quote_outdated")
        )


def receipt():
    """A sealed job's, in which all is right up to the broker's signature."""
    made = json.loads((ROOT / "tests/receipts/data/receipt-1.json").read_text())
    script = (BUNDLE / "job.sbatch").read_bytes()
    made["decision"] |= {"needs": ["sealed-jobs"], "tee": "tdx", "emulated": False}
    made["decision"]["script_sha256"] = hashlib.sha256(script).hexdigest()
    quote = {"hardware": {"report": evidence.tdx_quote().hex(), "certificates": ""}}
    release = {"format": 1, "nonce": ZEROS, "recipient": "", "signature": ZEROS * 2}
    made["sealed"] = {
        "id": json.loads(script.splitlines()[1].removeprefix(b"#SEALED "))["manifest"],
        "script": script.hex(),
        "manifest": (BUNDLE / "manifest.json").read_text(),
        "release": release | {"evidence": quote},
    }
    return json.dumps(made).encode()


def requests():
    recipient = json.loads((BUNDLE / "manifest.json").read_text())["result_recipient"]
    claims = {"debug": False, "measurement": "00" * 48, "launch_data": ZEROS}
    kinds = [
        {"emulated": claims | {"report_data": ZEROS * 2}},
        {"hardware": {"report": evidence.tdx_quote().hex(), "certificates": ""}},
    ]
    asked = {"manifest": ZEROS, "recipient": recipient}
    return lines(
        {"introduce": {"depositor": ZEROS}},
        {"deposit": {"depositor": "11" * 32, "deposit": "{}", "signature": ZEROS * 2}},
        *({"release": asked | {"evidence": kind}} for kind in kinds),
        {"release": asked | {"evidence": kinds[0], "job": ZEROS * 2}},
        {"release": asked | {"evidence": kinds[0], "run": RUN}},
        {"commit": {"manifest": ZEROS, "run": RUN, "part": PART, "signature": ZEROS * 2}},
    )


def study():
    """With the words that study.rs puts keys in place of."""
    job, broker = (
        json.loads((BUNDLE / "manifest.json").read_text()),
        {"address": "", "key": "BROKER"},
    )
    secret = {"name": "a", "broker": broker, "owner": "USER", "allow_emulated": True}
    secret["recipient"] = job["result_recipient"]
    job |= {"format": 3, "broker": broker, "depositor": "USER", "tasks": "1-9:2,40", "keep": True}
    sources = [{"public": PART["disk"]}, "secret", {"kept": {"tasks": "1-3"}}]
    inputs = ({"name": "a", "path": "../a", "id": ZEROS, "source": source} for source in sources)
    kinds = [{"secret": secret}, "public", {"root": {"variables": ["A=b"]}}]
    return lines(
        *(job | {"data": [each]} for each in inputs),
        *({"format": 1, "disk": PART["disk"], "kind": kind} for kind in kinds),
    )


def array_script():
    header = json.loads(
        (BUNDLE / "job.sbatch").read_text().splitlines()[1].removeprefix("#SEALED ")
    )
    header["fixed"] = {"shape": {"cpus": 1}, "array": "1-9", "shown": {}}
    return f"#SEALED {json.dumps(header)}\n2-4:2".encode()


def main(corpora, state):
    (state / "certs").mkdir()
    stored = [
        (BUNDLE / name).read_bytes() for name in ("manifest.json", "result.json", "result.age")
    ]
    said = lines({"format": 1, "nonce": ZEROS}, {"released": "00"}, {"refused": "no"})
    said += lines({"started": {"start": "00", "certificate": ZEROS * 2}}, {"kept": PART["disk"]})
    certificate = {"run": RUN, "signature": ZEROS * 2}
    said += lines(
        json.loads(stored[1]) | {"format": 2, "manifest": ZEROS, "certificate": certificate}
    )
    seeds = {
        "study": [
            *study(),
            *lines({"keys": {"job": "", "data": [[PART]]}}),
            b"1-9:2,40%3",
            array_script(),
        ],
        "deposit": study(),
        "messages": [*stored, *said, b"\2\0\0\0\1x"],
        "handshake": [client_hello(), server_hello()],
        "payload": [archive(), b"\0\1"],
        "request": requests(),
        "evidence": [*reports(state / "certs"), receipt()],
    }
    for target, inputs in seeds.items():
        (corpora / target).mkdir(exist_ok=True)
        for index, content in enumerate(inputs):
            (corpora / target / f"seed-{index}").write_bytes(content)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
