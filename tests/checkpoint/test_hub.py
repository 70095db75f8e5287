"""Downloads, from a stand-in for the Hub's client."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub as hub
import pytest
from huggingface_hub.utils import TensorInfo

import hybrid_moe
from cpu_kernels import topology
from hybrid_moe.checkpoint import source
from tests.checkpoints import error, random_ids, reference_logits, write_checkpoint

DECOYS = "original/model.safetensors", "metal/model.bin", "consolidated.safetensors", "modeling.py"


class Hub:
    def __init__(self, root):
        self.remote, self.cache, self.fetched, self.online = root / "remote", root / "cache", set(), True
        self.model = write_checkpoint(self.remote, save={"max_shard_size": "600KB"})
        self.wanted = {path.name for path in self.remote.iterdir()}
        self.cache.mkdir()
        for name in DECOYS:
            (self.remote / name).parent.mkdir(exist_ok=True)
            (self.remote / name).write_text("not needed")

    def list_repo_tree(self, name):
        if not self.online:
            raise ConnectionError("no route")
        return [SimpleNamespace(path=path.name, size=path.stat().st_size) for path in self.remote.iterdir()]

    def hf_hub_download(self, name, file, revision=None):
        self.fetched.add(file)
        return shutil.copy(self.remote / file, self.cache)

    def snapshot_download(self, name, revision, allow_patterns):
        for pattern in allow_patterns:
            for path in self.remote.rglob(pattern):
                self.hf_hub_download(name, str(path.relative_to(self.remote)))

    def try_to_load_from_cache(self, name, file):
        return str(self.cache / file) if (self.cache / file).exists() else None

    def parse_safetensors_file_metadata(self, name, file, revision):
        data = (self.remote / file).read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return SimpleNamespace(tensors={k: TensorInfo(**v) for k, v in header.items() if k != "__metadata__"})

    @property
    def weights(self):
        return {name for name in self.fetched if name.endswith(".safetensors")}


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = Hub(tmp_path)
    for name in dir(Hub):
        if not name.startswith("_") and hasattr(hub, name):
            monkeypatch.setattr(hub, name, getattr(fake, name))
    return fake


def test_only_what_is_needed_is_fetched_and_then_no_network_is(fake):
    ids = random_ids(9)
    assert error(hybrid_moe.load("owner/name")(ids), reference_logits(fake.model, ids)) < 0.04
    assert fake.fetched == fake.wanted
    fake.online = False
    assert hybrid_moe.load("owner/name").generate("a", 4, temperature=0)


def test_an_unfinished_download_goes_on(fake):
    hybrid_moe.load("owner/name")
    (fake.cache / (lost := min(fake.weights))).unlink()
    fake.fetched.clear()
    hybrid_moe.load("owner/name")
    assert fake.weights == {lost}


@pytest.mark.parametrize(
    ("fault", "message"), [("ram", "of RAM"), ("disk", "HF_HOME"), ("tokenizer", "tokenizer.json"), ("net", "network")]
)
def test_a_refusal_comes_before_the_weights(fake, monkeypatch, fault, message):
    fake.online = fault != "net"
    if fault == "ram":
        monkeypatch.setattr(topology, "available_ram", lambda: 1 << 20)
    elif fault == "disk":
        monkeypatch.setattr(source.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    elif fault == "tokenizer":
        (fake.remote / "tokenizer.json").write_text("{")
    with pytest.raises(hybrid_moe.HybridMoeError, match=message):
        hybrid_moe.load("owner/name")
    assert not fake.weights
