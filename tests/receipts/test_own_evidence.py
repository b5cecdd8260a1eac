"""`teesched verify` on evidence that the tests make, so that it needs no third party's files."""

import base64
import json
import ssl
import struct
import subprocess

import pytest

import evidence
from cluster import ROOT, TEESCHED


def failures(folder, contents, *options):
    """The failed checks of each file."""
    paths = [folder / f"evidence-{index}" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    run = subprocess.run([TEESCHED, "verify", "--json", *paths, *options], capture_output=True)
    assert run.returncode == 1 and run.stdout, run.stderr
    return [
        {check["name"] for check in result["checks"] if check["status"] == "failed"}
        for result in json.loads(run.stdout)["results"]
    ]


@pytest.mark.parametrize(
    ("fields", "options", "failed"),
    [
        ({}, [], set()),
        ({}, ["--min-tcb=3,0,8,115", f"--measurement={evidence.MEASUREMENT.hex()}"], set()),
        ({"data": b"hi"}, ["--report-data=6869"], set()),
        ({"data": b"hi!"}, ["--report-data=6869"], {"report-data"}),
        ({}, ["--measurement=00"], {"measurement"}),
        ({}, ["--min-tcb=3,0,28,115"], {"tcb"}),
        ({"launch_tcb": bytes(8)}, ["--min-tcb=0,0,0,0"], {"tcb"}),
        ({"launch_tcb": bytes(8)}, ["--floor=milan snp=0 microcode=0"], set()),
        (
            {"launch_tcb": bytes(8)},
            ["--floor=milan snp=0 microcode=0", "--min-tcb=1,0,0,0"],
            {"tcb"},
        ),
        ({"tcb": b"\4" + evidence.TCB[1:]}, [], {"tcb"}),
        ({"chip": bytes(range(1, 65))}, [], {"tcb"}),
        ({"chip": bytes(64)}, [], set()),
        ({"chip": bytes(64), "tcb": bytes(8)}, [], {"tcb"}),
        ({"policy": 0xB0000}, [], {"debug"}),
        ({"policy": 0x70000}, [], {"policy"}),
    ],
)
def test_each_claim_of_a_report_is_judged_and_a_strangers_key_never_verifies(
    chip, fields, options, failed
):
    assert failures(chip, [evidence.snp_report(chip, **fields)], *options) == [failed | {"chain"}]


def test_any_changed_byte_breaks_the_signature(chip):
    good = evidence.snp_report(chip)
    changed = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(0, len(good), 3)]
    assert all(failed & {"signature", "evidence"} for failed in failures(chip, changed))


def test_a_report_reads_in_any_usual_wrapping(chip, tmp_path):
    raw = evidence.snp_report(chip)
    forms = [base64.encodebytes(raw), raw.hex("\n", 30).encode("utf-16"), b"HCLA" + bytes(28) + raw]
    assert failures(tmp_path, forms) == [{"signature"}] * 3
    pem = ssl.DER_cert_to_PEM_cert((chip / "vcek.der").read_bytes())
    (tmp_path / "chip.pem").write_text(f"a title\n{pem}", encoding="utf-8-sig", newline="\r\n")
    assert failures(tmp_path, forms) == [{"chain"}] * 3


def test_a_receipt_is_bound_to_its_report_and_brings_the_hosts_certificates(chip, tmp_path):
    text = (ROOT / "tests/receipts/data/receipt-1.json").read_text().replace(".0,", ",")
    receipt = json.loads(text)
    receipt["decision"] |= {"tee": "sev-snp", "emulated": False}
    report = evidence.snp_report(chip, evidence.binding(receipt))
    vcek = (chip / "vcek.der").read_bytes()
    table = b"\1" * 16 + struct.pack("<II", 48, len(vcek)) + bytes(24) + vcek
    receipt["evidence"] = {"report": report.hex(), "certificates": table.hex()}
    both = [json.dumps(each).encode() for each in (receipt, receipt | {"job_id": 1})]
    assert failures(tmp_path, both) == [{"chain"}, {"chain", "binding"}]


@pytest.mark.parametrize(
    ("quote", "measurement"),
    [
        (evidence.sgx_quote, evidence.MEASUREMENT[:32]),
        (evidence.tdx_quote, evidence.MEASUREMENT + bytes(3 * 48)),
    ],
    ids=["sgx", "tdx"],
)
def test_a_quotes_claims_are_read(quote, measurement, tmp_path):
    quotes = [quote(b"hi"), quote(b"hi", debug=True), quote(b"ho")]
    found = failures(tmp_path, quotes, f"--measurement={measurement.hex()}", "--report-data=6869")
    assert found == [{"signature"}, {"signature", "debug"}, {"signature", "report-data"}]


def test_an_mrtd_alone_is_no_measurement(tmp_path):
    option = f"--measurement={evidence.MEASUREMENT.hex()}"
    assert failures(tmp_path, [evidence.tdx_quote()], option) == [{"signature", "measurement"}]
