"""Measurement files as people save them."""

import csv
import io
import json
import subprocess

import pytest

from cluster import TEESCHED
from teesched import TeeschedError, _core, predict_table, spreadsheet, table
from teesched.cli import main

CLEAN = "workload,tee,resident_mib,native_s,tee_s\ncafé,sgx1,1500,1.5,3.75\nb,sev-snp,,0.25,0.5\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
PLATFORMS = {"traced": {"tee": "custom", "emulated": True, "epc_mib": None}}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", ",,\n,,,,\n").encode(),
        CLEAN.replace(",", " , ").encode(),
        CLEAN.replace("1500", '"1,500"').encode(),
        CLEAN.replace("native_s", "Native (s)").replace("sev-snp", "SEV_SNP").encode(),
        CLEAN.replace(",,", ",N/A,").encode(),
        CLEAN.replace(",,", ",NaN,").encode(),
        f"Timings, by workload\n\n{CLEAN}".encode(),
        CLEAN.replace("\nb,", '\n# bad run,sev,1,1,9\n#a "remark, with a quote\nb,').encode(),
        CLEAN.replace("tee_s", "tee_s,note").encode(),
        CLEAN.replace("\nb,", f"\n\ufeff{CLEAN.splitlines()[0]}\nb,").encode(),
        GERMAN.encode(),
        f"sep=;\n{GERMAN}".replace("1500", "1.500").encode(),
        GERMAN.replace("1500", "1\u202f500").encode(),
    ],
)
def test_saved_forms_read_like_the_clean_file(saved, tmp_path):
    path = tmp_path / "saved.csv"
    path.write_bytes(saved)
    rows = table.read_measurements(path)
    assert rows == table.parse_measurements(CLEAN, "clean")
    assert [(r["family"], r["slowdown"]) for r in rows] == [("café", 2.5), ("b", 2.0)]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("workload;tee;resident_mib;slowdown\na;sgx1;1.500;9\n", "a fraction or thousands"),
        (CLEAN.replace("0.25", "fast"), "line 3, column native_s: 'fast' is not a number"),
        (CLEAN.replace("0.25", "inf"), "line 3, column native_s: 'inf'"),
        (CLEAN.replace("0.25", "0"), "line 3, column native_s: '0' is out of range"),
        (CLEAN.replace("1500", "1e999"), "line 2, column resident_mib"),
        (CLEAN.replace("sgx1", "sgx9"), "line 2, column tee: 'sgx9' is not a TEE"),
        (CLEAN.replace("sgx1", ""), "line 2, column tee"),
        (CLEAN.replace(",0.5", ","), "line 3, column tee_s: empty"),
        (CLEAN.replace("3.75", "3750000"), "check the units"),
        (CLEAN.replace("1.5", "1,5"), "line 2: 6 cells under 5 headings"),
        (CLEAN.replace("b,", '"b,'), "line 3: unexpected end"),
        (CLEAN.replace("tee_s", "Native_s"), "native_s appears twice"),
        ('workload,tee,slowdown\na,sev,"1,250"\n', "could be a fraction or thousands"),
        ("workload,platform,slowdown\na,tracd,2\n", "'tracd' is not a platform here"),
        ("workload,slowdown\na,2\n", "neither a tee nor a platform"),
        ("", "no heading"),
        ("workload,tee,slowdown\na,sev,9%\n", "line 2, column slowdown: '9%' is a percentage"),
        ("workload,tee,Slowdown (%)\na,sev,9\n", "line 1, column slowdown: .* is a percentage"),
        ("workload,tee,slowdown\na,sev,0.09\n", "line 2, column slowdown: 0.09 would be"),
        ("workload,tee,native_s,tee_s,slowdown\na,sev,100,109,9\n", "slowdown: 9 contradicts"),
        ("workload,tee,slowdown,threads\na,sev,2\n", "line 2, column threads: the row ends"),
        (CLEAN.replace("\nb,", "\n#b,"), "line 3, column workload: '#b' could be a comment"),
        ("tee;workload;resident_mib;slowdown\nsev;a;2,100;2\n", "resident_mib: '2,100' could be"),
        ("tee\tworkload\tnative_s\ttee_s\nsev\ta\t998\t1.100\n", "tee_s: '1.100' could be"),
        (CLEAN.replace("1500", "1 5"), "line 2, column resident_mib: '1 5' is not a number"),
        ("workload,tee,threads,slowdown\na,sev,1.024,2\n", "threads: '1.024' is not a whole"),
        (CLEAN.replace("resident_mib", "Resident (MB)"), "line 2, column resident_mb: .* not read"),
        (CLEAN.replace("resident_mib", "resident_gb"), "name that column resident_mib, in MiB"),
        (CLEAN.replace("resident_mib", "MaxRSS"), "name that column resident_mib"),
        (CLEAN.replace("resident_mib", "cpus"), "name that column threads"),
    ],
)
def test_a_bad_row_is_named(text, named):
    with pytest.raises(TeeschedError, match=named):
        table.parse_measurements(text, "t.csv", PLATFORMS)


def test_a_platform_fills_in_only_what_the_row_leaves_out():
    text = "workload,platform,tee,slowdown,node\na,Traced,,2,n1\nb,traced,sev,2,\n"
    own, older = table.parse_measurements(text, "t.csv", PLATFORMS)
    assert [own[k] for k in ("platform", "tee", "emulated", "node")] == [
        "traced",
        "custom",
        1,
        "n1",
    ]
    assert older["tee"] == "sev"


def test_large_and_binary_files_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "t.xlsx"
    path.write_bytes(b"PK\3\4\0\0" * 10)
    with pytest.raises(TeeschedError, match="save it as CSV"):
        table.read_measurements(path)
    monkeypatch.setattr(spreadsheet, "MAX_BYTES", 10)
    with pytest.raises(TeeschedError, match="larger than the limit"):
        table.read_measurements(path)


def test_predict_table_keeps_rows_and_ignores_names_and_results(cli, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(
        "family,tee,resident_mib,slowdown,low,mine\n"
        "npb-cg,sgx1,900,76,1,-n64\nother,sgx1,900,unknown,1,=1+1\nx,sgx1,20,,,\nx,vm,,,,\n"
    )
    first, second, small, vm = csv.DictReader(io.StringIO(cli("predict", "--table", path)))
    assert list(first)[-4:] == ["mine", "predicted", "low", "high"]
    assert (first["slowdown"], first["mine"], second["mine"]) == ("76", "'-n64", "'=1+1")
    assert first["input_low"] == "1"
    assert first["predicted"] == second["predicted"]
    assert float(first["low"]) < float(first["predicted"]) < float(first["high"])
    assert float(first["predicted"]) > 5 > float(small["predicted"]) > float(vm["predicted"]) >= 1


def test_a_column_that_is_nearly_right_is_pointed_out(capsys):
    table.parse_measurements(CLEAN, "clean")
    assert capsys.readouterr().err == ""
    table.parse_measurements(CLEAN.replace("resident_mib", "Native syscall"), "typed")
    assert "'Native syscall' is not read; if it holds native_syscalls" in capsys.readouterr().err


@pytest.mark.parametrize(
    "saved",
    [
        "tee\tresident_mib\ttee_s\nsgx1\t2.100\t2609,65\n",
        'tee,resident_mib,tee_s\nsgx1,"2,100","2,609.65"\n',
        "tee;resident_mib;native_s;tee_s\nsgx1;2.100;139,5;1.5\n",
    ],
)
def test_unread_results_settle_the_decimal_mark_only_if_nothing_else_does(saved):
    ((_, _, row),) = table.rows_of(table.open_sheet(saved, "t.csv"), {}, results=False)
    assert row["resident_mib"] == 2100
    assert "tee_s" not in row


def test_predict_table_says_once_what_it_assumed(tmp_path, capfd):
    path = tmp_path / "t.csv"
    path.write_text("tee,numa_policy\nsev,Default\nsev,defualt\nsev,defualt\nsgx1,\nsgx1,\n")
    assert main(["predict", "--table", str(path)]) == 0
    policy, size = capfd.readouterr().err.splitlines()
    assert "line 3, column numa_policy: 'defualt' is not known" in policy
    assert "2 sgx1 rows, from line 5" in size


def test_text_in_another_alphabet_keeps_its_letters(tmp_path):
    path = tmp_path / "t.csv"
    path.write_bytes(CLEAN.replace("café", "Расчёт белка").encode("cp1251"))
    assert table.read_measurements(path)[0]["workload"] == "Расчёт белка"


def test_times_with_three_decimals_read_without_other_evidence():
    (row,) = table.parse_measurements("tee\tworkload\tnative_s\ttee_s\nsev\ta\t2.000\t2.500\n", "t")
    assert (row["native_s"], row["tee_s"]) == (2, 2.5)


def test_a_size_is_never_ignored(cli, tmp_path):
    (tmp_path / "t.csv").write_text("tee,mem_mib\nsgx1,900\n")
    (row,) = json.loads(cli("predict", "--table", "t.csv", "--json"))
    by_name, by_request = predict_table(
        {"tee": "sgx1", k: 900} for k in ("resident_mib", "mem_mib")
    )
    assert by_name == by_request and row["predicted"] == pytest.approx(by_name.predicted, 1e-5)
    with pytest.raises(TeeschedError, match="name that column resident_mib"):
        predict_table([{"tee": "sgx1", "resident_gb": 1}])


def test_every_column_and_text_of_the_users_is_kept(cli, tmp_path):
    (tmp_path / "t.csv").write_text("tee,x,x,high\nsev,+A1,-2+3,-1.5\n")
    assert cli("predict", "--table", "t.csv").splitlines()[1].startswith("sev,'+A1,'-2+3,-1.5,")
    (row,) = json.loads(cli("predict", "--table", "t.csv", "--json"))
    assert list(row.values())[:4] == ["sev", "+A1", "-2+3", "-1.5"]


@pytest.mark.parametrize(
    ("rows", "padding", "says"),
    [(100_000, 0, ""), (1_100_000, 0, "limit of 1,000,000 rows"), (1, 1 << 30, "over 128 MiB")],
)
def test_a_large_table_is_predicted_or_refused_under_a_memory_cap(tmp_path, rows, padding, says):
    with (tmp_path / "t.csv").open("w") as file:
        file.write("tee,workload,threads,resident_mib\n" + "sev,w,4,2000\n" * rows)
        file.truncate(padding or None)
    argv = ["prlimit", f"--as={250 << 20}", TEESCHED, "predict", "--table", "t.csv"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\n")) == ((1, 0) if says else (0, rows + 1))
    assert says in done.stderr


@pytest.mark.parametrize("heading", ["memGB", "Memory Utilized", "AveRSS", "heap_mb", "nproc"])
@pytest.mark.parametrize("cell", ["200", "~200", ".5"])
def test_a_size_under_any_usual_heading_is_refused(cli, tmp_path, heading, cell):
    (tmp_path / "t.csv").write_text(f"tee,{heading}\nsgx2,{cell}\n")
    assert "line 2" in cli("predict", "--table", "t.csv", code=1)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("tee,resident_mib,resident_gb\nsgx2,,200", "line 2, column resident_gb: is not read"),
        ("tee,CPU\nsgx2,32", "line 2, column cpu: is not read"),
        ("tee,batch_size\nsgx2,32", "line 2, column batch_size: is not read"),
        ("tee,resident_mib,notes\nsgx2,2,100", "line 2, column notes: holds a number"),
        ("id,tee\n# 12,sev\n13,sev", "line 2, column id: a row that is commented out"),
    ],
)
def test_what_may_have_been_misread_is_named(tmp_path, capfd, text, says):
    (tmp_path / "t.csv").write_text(text)
    assert main(["predict", "--table", "t.csv"]) == 0
    assert says in capfd.readouterr().err


def test_a_word_or_two_in_an_older_encoding_reads_rightly():
    western = ["Loïc", "naïve", "µs", "5µm", "±1", "£5", "œuvre", "Müller", "Größe", "año", "°C"]
    others = [("cp1251", "Расчёт нагрузки"), ("utf-8", "Loïc")]
    for encoding, word in [("cp1252", word) for word in western] + others:
        text = f"tee,workload\nsev,{word}\n"
        assert _core.table_text(text.encode(encoding), "saved.csv") == text
