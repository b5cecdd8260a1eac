"""`teesched predict` and the Python interface."""

import doctest
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import teesched
from cluster import TEESCHED, wait_for
from teesched import table, units
from teesched.cli import main

PAGING = Path(teesched.__file__).parent / "data/profiles/npb-cg.json"


def by_name(text):
    return {platform["name"]: platform for platform in json.loads(text)["platforms"]}


def test_an_empty_request_is_answered_for_every_reference_platform(cli):
    text = cli("predict", "--json")
    assert json.loads(text)["decision"]["platform"] == "sev-snp"
    assert set(by_name(text)) == {"sev", "sev-es", "sev-snp", "tdx", "sgx1", "sgx2"}
    for name, p in by_name(text).items():
        reasons = ["no profile shows that the job works in an enclave"] * name.startswith("sgx")
        assert (p["tee"], p["tier"]) == (name, "request")
        assert (p["eligible"], p["reasons"]) == (not reasons, reasons)
        assert p["low"] < p["slowdown"] < p["high"] and p["startup_s"] > 0
    assert by_name(text)["sgx1"]["warnings"][0]["kind"] == "memory-unknown"


def test_a_job_without_a_size_is_not_taken_for_a_tiny_one():
    def on_sgx1(**job):
        return teesched.predict(platform="sgx1", **job).platforms[0].slowdown

    assert on_sgx1() == on_sgx1(mem="1G") > 10
    assert on_sgx1(mem="0") == on_sgx1(mem="64G")


def test_a_sample_scaled_up_without_a_time_takes_longer_and_is_no_slower(tmp_path):
    path = tmp_path / "sample.json"
    sample = {"elapsed_s": 2, "cpu_s": 2, "peak_resident_mib": 13, "minor_faults": 3300}
    path.write_text(json.dumps({"format": 1, "peak_threads": 1, **sample}))
    small, large = (
        teesched.predict(path, mem=mem, platform="sev").platforms[0] for mem in ("14M", "64G")
    )
    assert large.slowdown == pytest.approx(small.slowdown, rel=0.05)
    assert large.total_s > 3600 > 60 > small.total_s


def test_a_refusal_gives_each_reason(cli):
    text = cli("predict", "--mem=200G", "--level=enclave", "--max-slowdown=1.2", "--json")
    assert json.loads(text)["decision"]["platform"] is None
    assert "small-tcb" in by_name(text)["tdx"]["reasons"][0]
    assert "ceiling" in by_name(text)["sgx2"]["reasons"][0]


def test_the_text_explains_a_scaled_profile(cli):
    text = cli("predict", PAGING, "--mem", "10G", "-c", "4", "-t", "1:00:00", "--platform", "sgx1")
    for expected in ("% paging past the EPC", "thread slots", "scaled to 8.9x the memory, 4.0x"):
        assert expected in text
    assert "sev" not in text and "goes to sgx1" in text


def test_a_stretched_sample_gives_two_answers_and_says_how_to_get_one(cli):
    sample, job = PAGING.with_name("bwa-40.json"), ["--time=30", "--platform=sgx1"]
    (own,), (stretched,) = (
        json.loads(cli("predict", sample, *job, *mem, "--json"))["platforms"]
        for mem in ([], ["--mem=4G"])
    )
    second = stretched["at_sample_size"]
    assert own["at_sample_size"] is None and second["slowdown"] == own["slowdown"] < 1.5
    assert stretched["low"] > second["high"]
    message, *_ = lines = cli("predict", sample, *job, "--mem=4G").splitlines()
    assert f"at the sample's 71 MiB it is {own['slowdown']:.2f}x" in message
    assert any(line.split()[:4] == ["at", "71", "MiB", f"{own['slowdown']:.2f}x"] for line in lines)
    assert "--smaller" in message
    assert (
        "--smaller" in cli("predict", sample, *job, "--mem=4G", "--max-slowdown=2").split("\n\n")[0]
    )


def test_a_gain_within_the_noise_does_not_buy_less_protection():
    forecast = teesched.predict(mem="8G", cpus=1, time="8:00:00")
    slowdowns = {p.name: p.slowdown for p in forecast.platforms}
    assert forecast.decision.platform == "sev-snp" and slowdowns["sev"] < slowdowns["sev-snp"]
    assert "it ties with sev, and protects more" in forecast.decision.message
    assert "less than the prediction can tell" in forecast.decision.why


def test_a_command_is_profiled_and_keeps_out_of_the_json(cli):
    assert by_name(cli("predict", "--json", "--", "echo", "noise"))["sev"]["tier"] == "profile"
    assert "status 3" in cli("predict", "--", "sh", "-c", "exit 3", code=1)
    cli("predict", "--level", "secret", "--", "touch", "ran", code=1)
    assert not Path("ran").exists()


def test_terminating_predict_ends_its_command_and_leaves_no_files(tmp_path):
    scratch, pid = tmp_path / "scratch", tmp_path / "pid"
    scratch.mkdir()
    argv = [TEESCHED, "predict", "--", "sh", "-c", "echo $$ >new; mv new pid; exec sleep 100"]
    with subprocess.Popen(argv, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        wait_for(pid.exists)
        process.terminate()
    assert process.returncode == 1
    assert not Path("/proc", pid.read_text().strip()).exists()
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "code"),
    [("predict >&-", 0), ("profile -o p.json -- true >&-", 0), ("predict --table - <&-", 1)],
)
def test_a_closed_stream_is_no_crash(words, code):
    done = subprocess.run(["sh", "-c", f'"$0" {words}', TEESCHED], capture_output=True, text=True)
    assert done.returncode == code
    assert "Traceback" not in done.stderr


def test_a_sweep_crosses_the_epc_and_is_drawn(cli):
    text = cli("predict", "--sweep=mem", "--mem=90M", "--platform=sgx1", "--plot=s.svg", "--json")
    curve = {s["mem_mib"]: s["platforms"][0]["slowdown"] for s in json.loads(text)["sweep"]}
    assert curve[90] < 2 < 10 < curve[1024]
    assert "<svg" in Path("s.svg").read_text()
    assert cli("predict", "--sweep", "cpus").splitlines()[-1].split()[0] == "128"


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--mem", "lots"], "'lots' is not an amount of memory"),
        (["--time", "2h"], "'2h' is not a time"),
        (["--cpus", "0"], "0 CPUs"),
        (["--level", "secret"], "confidential"),
        (["--platform", "sgx"], "sgx1"),
        (["--max-slowdown", "nan"], "nan is not a ceiling"),
        (["--plot", "a.doc"], ".png"),
        (["--table", "a.csv", "--mem", "1G"], "--table"),
        (["absent.json"], "absent.json"),
    ],
)
def test_a_mistake_is_named(cli, words, named):
    assert named in cli("predict", *words, code=1)


def test_slurms_syntaxes():
    memory = {"500": 500, "8g": 8192, "1T": 1 << 20, "1536K": 2, "1.5GB": 1536, "0": 0}
    assert {text: units.parse_memory(text) for text in memory} == memory
    minutes = {"90": 90, "1:30": 2, "1:30:00": 90, "1-2": 1560, "1-2:3": 1563, "1-0:0:1": 1441}
    minutes |= {"0": math.inf, "UNLIMITED": math.inf}
    assert {text: units.parse_time(text) / 60 for text in minutes} == minutes


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_model_gives_a_custom_platform_its_figures(cli, tmp_path, version):
    site = tmp_path / "teesched.toml"
    site.write_text(
        'state_dir = "."\n[platform.traced]\ntee = "custom"\ncommand = ["strace"]\n'
        'provides = ["encrypted-memory"]\nemulated = true\n'
    )
    assert teesched.predict().platforms[0].slowdown is None
    assert "no model" in cli("predict")
    sample = Path(__file__).parent / f"data/model-format-{version}.json"
    shutil.copy(sample, tmp_path / "model.json")
    forecast = teesched.predict()
    assert (forecast.model, forecast.decision.platform) == ("sample", "traced")
    assert forecast.platforms[0].slowdown == pytest.approx(3.0)
    assert "traced (emulated)" in cli("predict")


def test_a_profile_and_its_row_are_predicted_alike():
    row = teesched.columns(PAGING, "sgx1")
    assert set(row) <= set(table.PROFILE_COLUMNS)
    (interval,) = teesched.predict_table([row])
    direct = teesched.predict(PAGING, platform="sgx1").platforms[0]
    assert interval.predicted == pytest.approx(direct.slowdown, rel=1e-12)


def test_the_example_in_the_docstring():
    assert doctest.testmod(teesched) == (0, 3)


def test_predicting_imports_no_numerical_library():
    script = "import sys, teesched.cli as c; c.main(['predict']); sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_job_that_spills_to_another_socket_is_predicted_alike_as_a_row(cli, tmp_path):
    site = tmp_path / "sockets.toml"
    (tmp_path / "t.csv").write_text("platform,threads,resident_mib\nsgx,32,4096\n")
    found = []
    for cores in (8, 64):
        site.write_text(f'[platform.sgx]\ntee = "sgx2"\ncores_per_socket = {cores}\n')
        (job,) = teesched.predict(mem=4096, cpus=32, config=site).platforms
        (row,) = json.loads(cli("predict", "--config", site, "--table=t.csv", "--json"))
        assert row["predicted"] == pytest.approx(job.slowdown, rel=1e-5)
        found.append(job.slowdown)
    assert found[0] > found[1]


def test_predict_says_when_it_cannot_see_the_sites_model(capfd, tmp_path):
    site = tmp_path / "elsewhere.toml"
    site.write_text('state_dir = "state"\n[platform.sev]\ntee = "sev"\n')
    for warns in (True, False):
        assert main(["predict", "--config", str(site)]) == 0
        assert ("uses the shipped model" in capfd.readouterr().err) == warns
        (tmp_path / "state").mkdir(exist_ok=True)


def test_a_port_rules_out_the_platforms_that_do_not_serve_it(cli, tmp_path):
    site = tmp_path / "ports.toml"
    site.write_text(
        '[platform.closed]\ntee = "sev-snp"\n[platform.open]\ntee = "tdx"\n'
        "qemu.ports = { first = 8000, last = 8999 }\n"
    )

    def predict(*words, code=0):
        return cli("predict", "--config", site, *words, code=code)

    assert "goes to closed" in predict()
    text = predict("--port=8888", "--tee-port=8889")
    assert "goes to open" in text and "--tee-port=8888,8889 " in text
    refused = by_name(predict("--port=8888", "--port=22", "--json"))
    assert refused["open"]["reasons"] == ["does not serve port 22"]
    assert '"http" is not a port' in predict("--port=http", code=1)


def test_the_answer_comes_first_and_the_other_platforms_need_verbose(cli):
    short, long = (cli("predict", PAGING, "--mem=2G", *more) for more in ([], ["--verbose"]))
    first, why, *_ = short.splitlines()
    assert "goes to" in first and why.startswith("  why: ") and "next: sbatch --tee=" in short
    assert "paging past the EPC" in long and "paging past the EPC" not in short
