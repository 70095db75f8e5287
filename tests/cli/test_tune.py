import pytest

from hybrid_moe.config import config_text, read_config

USERS = "# mine\nmoe_backend: torch\nnum_gpu_experts: 4\ncpu_threads: 2\nlayers: {0: {gpu_experts: [1]}}\n"


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(USERS)
    return tmp_path / "mine.yaml"


def test_it_writes_the_fastest_point_beside_the_users_file(run, tiny, mine):
    code, out, log = run("tune", tiny[0], "--config", mine, "--new-tokens", 3)
    rows = [line.split() for line in out.splitlines()[1:-1]]
    (best,), tuned = (row for row in rows if "fastest" in row), read_config(mine.with_name("tuned.yaml"))
    assert code == 0 and log.count("Loaded") == 1 and len(rows) == 10 and {row[1] for row in rows} == {"1", "2"}
    assert float(best[2]) == max(float(row[2]) for row in rows) and tuned.cpu_threads == int(best[1])
    assert tuned.num_gpu_experts == (4 if best in rows[::5] else int(best[0]))
    assert tuned.layers == {0: (1,)} and mine.read_text() == USERS
    assert mine.with_name("tuned.png").read_bytes().startswith(b"\x89PNG")
    assert run("generate", "--config", "tuned.yaml", "--prompt", "a", "--max-new-tokens", 2)[0] == 0


def test_with_no_gpu_it_varies_the_threads(run, tiny, mine):
    code, out, _ = run("tune", tiny[0], "--device", "cpu", "--cpu-threads", 3, "--new-tokens", 3)
    assert code == 0 and "Only the threads" in out and [x.split()[1] for x in out.splitlines()[1:4]] == ["3", "2", "1"]


@pytest.mark.parametrize(("words", "message"), [([], "exists"), (["--config", "mine.yaml", "--force"], "inputs")])
def test_no_file_is_replaced(run, tiny, mine, words, message):
    code, _, log = run("tune", tiny[0], "--output", mine, *words)
    assert code == 1 and message in log and mine.read_text() == USERS


@pytest.mark.parametrize("budget", ["12GiB", "11.3GB", "0.001M"])
def test_a_written_config_reads_back_the_same(tmp_path, budget):
    config = read_config(
        model="no: #1", gpu_memory=budget, cuda_graph=False, miss_share=0.25, layers="{1-2: {num_gpu_experts: all}}"
    )
    (tmp_path / "c.yaml").write_text(config_text(config))
    assert read_config(tmp_path / "c.yaml") == config
