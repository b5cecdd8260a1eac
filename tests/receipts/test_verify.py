"""`teesched verify`, on public evidence from real machines."""

import base64
import json
import ssl
import struct
import subprocess
from pathlib import Path

import pytest

import skips
from cluster import TEESCHED
from skips import needs_samples

SAMPLES = skips.SAMPLES / "evidence"
RECEIPT = Path(__file__).parent / "data/receipt-1.json"
# Each sample, a time at which it is good, and how many of its first bytes are signed or signature.
GOOD = {
    "sev-snp": (SAMPLES / "snp/report_milan.hex", 1750414563, 1184),
    "sgx2": (SAMPLES / "dcap/sgx_quote", 1750416971, 1012),
    "tdx": (SAMPLES / "dcap/tdx_quote", 1750414563, 1218),
}
SNP, SNP_TIME, _ = GOOD["sev-snp"]
TURIN = SAMPLES / "turin/attestation_report.bin"
VCEK = SAMPLES / "snp/vcek_milan.der"
# What lets the older samples pass.
LOWERED = [
    "--floor=milan snp=8 microcode=115 report=2 alias-check=0 mitigations=0",
    "--floor=intel configured=0",
]

each_tee = pytest.mark.parametrize("tee", GOOD)


def verify(*argv, floors=LOWERED, **options):
    argv = [TEESCHED, "verify", *floors, *map(str, argv)]
    return subprocess.run(argv, capture_output=True, text=True, **options)


def results(*argv, **options):
    run = verify("--json", *argv, **options)
    report = json.loads(run.stdout)
    assert run.returncode == (0 if report["verified"] else 1)
    return report["results"]


def failed(*argv):
    (result,) = results(*argv)
    names = {check["name"] for check in result["checks"] if check["status"] == "failed"}
    assert result["verified"] == (not names) == bool(result["proved"])
    return names


def evidence(tee):
    path = GOOD[tee][0]
    return bytes.fromhex(path.read_text()) if path == SNP else path.read_bytes()


def support(tee):
    path, time, _ = GOOD[tee]
    files = f"--certs={VCEK}" if path == SNP else f"--collateral={path}_collateral.json"
    return [files, f"--at={time}"]


def receipt(path, report=None, certificates=b"", **decision):
    content = json.loads(RECEIPT.read_text())
    content["decision"] |= decision
    if report:
        content["evidence"] = {"report": report.hex(), "certificates": certificates.hex()}
    path.write_text(json.dumps(content))
    return path


def flipped(data, offset, bit=1):
    return data[:offset] + bytes([data[offset] ^ bit]) + data[offset + 1 :]


@needs_samples
@each_tee
def test_good_evidence_verifies_with_the_files_beside_it(tee):
    run = verify(GOOD[tee][0], "--at", GOOD[tee][1])
    assert run.returncode == 0
    assert run.stdout.startswith("verified: ")
    assert "belongs to any job" in run.stdout.partition("Not proved:")[2]


@needs_samples
@each_tee
def test_any_changed_byte_is_rejected(tee, tmp_path):
    # A quote's length field after its body, and a version 4 quote's inner header, are not signed.
    unsigned = {"sgx2": range(432, 436), "tdx": [*range(632, 636), *range(764, 770)]}.get(tee, [])
    good = evidence(tee)
    offsets = [offset for offset in range(GOOD[tee][2]) if offset not in unsigned]
    for offset in offsets:
        (tmp_path / f"at-{offset}").write_bytes(flipped(good, offset))
    (tmp_path / "good").write_bytes(good)
    found = results(*tmp_path.iterdir(), *support(tee))
    assert len(found) == len(offsets) + 1
    assert [Path(result["file"]).name for result in found if result["verified"]] == ["good"]


@needs_samples
@each_tee
def test_good_evidence_on_another_jobs_receipt_is_rejected(tee, tmp_path):
    path = receipt(tmp_path / "r.json", evidence(tee), tee=tee, emulated=False)
    assert failed(path, *support(tee)) == {"binding"}


@needs_samples
@pytest.mark.parametrize(
    ("tee", "offset", "bit"), [("sev-snp", 10, 8), ("sgx2", 96, 2), ("tdx", 168, 1)]
)
def test_the_debug_bit_is_read(tee, offset, bit, tmp_path):
    (tmp_path / "debug").write_bytes(flipped(evidence(tee), offset, bit))
    assert failed(tmp_path / "debug", *support(tee)) == {"signature", "debug"}


@needs_samples
def test_outdated_or_expired_evidence_is_rejected():
    assert failed(SAMPLES / "dcap/tdx_quote_outdated", "--at=1771498731") == {"tcb"}
    assert failed(GOOD["tdx"][0], "--at=2026-06-01") == {"chain"}
    assert failed(SNP, "--at=2030-04-04T00:00+01:00") == {"chain"}
    assert failed(SNP, f"--at={SNP_TIME}", "--min-tcb=3,0,9,115") == {"tcb"}


@needs_samples
def test_strict_accepts_only_a_tcb_known_to_be_current():
    assert verify(GOOD["sgx2"][0], *support("sgx2"), "--strict").returncode == 1
    assert verify(SNP, *support("sev-snp"), "--strict").returncode == 1
    assert verify(TURIN, "--at=2026-06-01", "--strict", floors=[]).returncode == 0
    assert verify(GOOD["tdx"][0], *support("tdx"), "--strict", floors=[]).returncode == 0


@needs_samples
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("snp/report_milan.hex", "snp 8 is below 27, microcode 115 is below 222"),
        ("azure-hcl/hcl-report.bin", "snp 8 is below 27, microcode 115 is below 222"),
        ("vlek/test-vlek-report.bin", "snp 24 is below 27, microcode 217 is below 222"),
        ("dcap/sgx_quote", "needs another configuration"),
    ],
)
def test_old_firmware_is_refused_by_default_with_what_falls_short(name, words):
    def tcb(*floors):
        (result,) = results(SAMPLES / name, "--at=1750416971", "--min-tcb=0,0,0,86", floors=floors)
        return next(check for check in result["checks"] if check["name"] == "tcb")

    refusal = tcb()
    assert refusal["status"] == "failed" and words in refusal["detail"]
    assert tcb("--floor", refusal["detail"].split("'")[-2])["status"] == "warning"


@needs_samples
def test_expected_values_are_compared():
    good, sample = evidence("sgx2"), [GOOD["sgx2"][0], *support("sgx2")]
    measurement, data = good[112:144].hex(), b"Hello, world!".hex()
    assert not failed(*sample, f"--measurement={measurement.upper()}", f"--report-data={data}")
    shortened = [f"--measurement={measurement[:-2]}", f"--report-data={data[:-2]}"]
    assert failed(*sample, *shortened) == {"measurement", "report-data"}


@needs_samples
def test_a_certificate_that_amd_did_not_sign_is_rejected(tmp_path):
    genuine = VCEK.read_bytes()
    (tmp_path / "vcek.der").write_bytes(genuine.replace(b"Milan-B0", b"Milan-B1"))
    assert failed(SNP, f"--at={SNP_TIME}", "--certs", tmp_path) == {"chain"}


@needs_samples
def test_the_hosts_certificate_table_is_used(tmp_path):
    vcek = VCEK.read_bytes()
    for length, expected in [(len(vcek), {"binding"}), (2**32 - 1, {"signature", "binding"})]:
        table = b"\1" * 16 + struct.pack("<II", 48, length) + bytes(24) + vcek
        path = receipt(tmp_path / "r", evidence("sev-snp"), table, tee="sev-snp", emulated=False)
        assert failed(path, f"--at={SNP_TIME}") == expected


@needs_samples
def test_evidence_reads_in_any_usual_encoding(tmp_path):
    raw = evidence("sev-snp")
    forms = [raw, base64.encodebytes(raw), raw.hex("\n", 30).upper().encode("utf-16")]
    for index, form in enumerate(forms):
        (tmp_path / f"report-{index}").write_bytes(form)
    pem = ssl.DER_cert_to_PEM_cert(VCEK.read_bytes())
    (tmp_path / "chip").write_text(pem, encoding="utf-8-sig", newline="\r\n")
    assert [r["verified"] for r in results(*tmp_path.iterdir(), f"--at={SNP_TIME}")] == [True] * 3


def test_an_emulated_receipt_never_verifies(tmp_path):
    run = verify(RECEIPT)
    assert run.returncode == 1
    assert "NOT VERIFIED: job 4021 on sgx2 (emulated: no protection)" in run.stdout
    assert failed(receipt(tmp_path / "edited.json", emulated=False)) == {"evidence"}


def test_the_script_is_compared_with_the_decision(tmp_path):
    for text, expected in [("#!/bin/sh\n", {"platform"}), ("other", {"platform", "script"})]:
        (tmp_path / "job.sh").write_text(text)
        assert failed(RECEIPT, "--script", tmp_path / "job.sh") == expected


def test_a_job_id_finds_the_latest_receipts_of_that_job_alone(tmp_path):
    folder = tmp_path / "teesched/receipts"
    folder.mkdir(parents=True)
    for name in ["a-b-1", "a-b-1.0.0", "a-b-1.earlier-1", "a-b-12", "a-b-2.earlier-1", "c-12"]:
        receipt(folder / f"{name}.json")
    options = {"env": {"XDG_DATA_HOME": str(tmp_path)}, "cwd": tmp_path}
    found = {Path(result["file"]).name for result in results("1", **options)}
    assert found == {"a-b-1.json", "a-b-1.0.0.json"}
    assert "give the path" in verify("12", **options).stderr
    assert "job 2 has no receipt" in verify("2", **options).stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a receipt, report"),
        ('{"format": 1', "not a receipt"),
        ('{"format": 3}', "upgrade teesched"),
        ("0" * 2**21, "larger than the limit"),
    ],
    ids=["empty", "cut", "newer", "huge"],
)
def test_a_wrong_file_is_named(content, message, tmp_path):
    (tmp_path / "wrong").write_text(content)
    run = verify(tmp_path / "wrong")
    assert run.returncode == 1
    assert message in run.stderr
    assert str(tmp_path / "wrong") in run.stderr


@needs_samples
def test_azures_wrapper_is_unwrapped(tmp_path):
    wrapped = SAMPLES / "azure-hcl/hcl-report.bin"
    assert not failed(wrapped, "--at=2025-06-01")
    (tmp_path / "tdx").write_bytes(wrapped.read_bytes()[:32] + b"\x81" + bytes(2000))
    assert "Azure's HCL wrapper" in verify(tmp_path / "tdx").stderr


@needs_samples
def test_a_missing_part_is_named():
    vlek = verify(SAMPLES / "vlek/test-vlek-report.bin", "--at=2025-06-01")
    assert vlek.returncode == 1 and "intermediate certificate for VLEKs" in vlek.stdout
    info = SAMPLES / "intel-pcs/sample_tcbinfo_response_v5"
    for option in ("--collateral", "--"):
        said = verify(SAMPLES / "intel-pcs/quote_v5_sample.dat", option, info).stderr
        assert "Intel's TCB info" in said and "--collateral takes" in said


@needs_samples
def test_turins_fmc_level_is_shown_and_can_be_required():
    turin = [TURIN, "--at=2026-06-01"]
    assert "(FMC 1)" in verify(*turin).stdout
    assert [failed(*turin, f"--min-tcb=0,0,0,0{fmc}") for fmc in ("", ",1", ",2")] == [
        set(),
        set(),
        {"tcb"},
    ]
    assert failed(SNP, f"--at={SNP_TIME}", "--min-tcb=0,0,0,0,1") == {"tcb"}


def test_an_arrays_receipts_without_their_index_are_found_by_their_decision(tmp_path):
    folder = tmp_path / "teesched/receipts"
    folder.mkdir(parents=True)
    for job, decision in [(7, "a"), (8, "a"), (9, "b"), (10, "a")]:
        path = receipt(folder / f"c-{job}.json", id=decision)
        path.write_text(path.read_text().replace('"job_id": 4021', f'"job_id": {job}'))
    options = {"env": {"XDG_DATA_HOME": str(tmp_path)}, "cwd": tmp_path}
    found = [[Path(r["file"]).stem for r in results(job, **options)] for job in (7, 8)]
    assert found == [["c-7", "c-8", "c-10"], ["c-8"]]
