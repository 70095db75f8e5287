"""Finds a checkpoint in a folder or on the Hub. Weights are fetched last, after every check that needs none."""

import contextlib
import dataclasses
import functools
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from hybrid_moe.checkpoint import shards
from hybrid_moe.checkpoint.shards import Entry
from hybrid_moe.errors import CheckpointError, HybridMoeError, one_line, quoted, size

log = logging.getLogger(__name__)

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"
SMALL_FILES = {"config.json", "generation_config.json", INDEX, *TOKENIZER_FILES, "tokenizer_config.json"}
SMALL_FILES |= {"merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"}
SCHEME_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def _instead(names: Iterable[str]) -> str:
    """What to use in place of a model whose files or tensors have these names."""
    kinds = {
        r"\.gguf$": "GGUF is not read",
        r"\.(bin|pt|pth|ckpt|pkl)$": "Pickles are not read, since they can run code",
        r"^blk\.\d+\.ffn_": "Weights that were converted for KTransformers are not read",
    }
    names = [name.lower() for name in names]
    found = next((f"{what}. " for pattern, what in kinds.items() if any(re.search(pattern, n) for n in names)), "")
    return f"{found}Use a safetensors checkpoint as its authors published it, by its folder or its Hub id."


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def _files(self) -> Iterable[str]:
        return (file.name for file in self.path.iterdir())

    def _header(self, shard: str) -> dict[str, Entry]:
        return shards.read_header(self.path / shard)

    @functools.cached_property
    def shards(self) -> list[str]:
        if (self.path / INDEX).exists():
            weight_map = shards.read_json(self.path / INDEX).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise CheckpointError(f"{self.path / INDEX} has no weight_map. Download it again.")
            names = sorted({str(name) for name in weight_map.values()})
            for name in names:
                if name.startswith("/") or ".." in PurePosixPath(name).parts or not name.isprintable():
                    raise CheckpointError(f"{self.path / INDEX} names {quoted(name)}, which is not in its folder.")
            return names
        names = sorted(name for name in self._files() if name.endswith(".safetensors"))
        if SINGLE in names:
            return [SINGLE]
        if numbered := [name for name in names if re.search(r"-\d+-of-\d+\.safetensors$", name)]:
            return numbered
        raise CheckpointError(f"{self.path} has no {SINGLE} and no {INDEX}. {_instead(self._files())}")

    def tensors(self) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        with ThreadPoolExecutor(8) as threads:
            for shard, header in zip(self.shards, threads.map(self._header, self.shards), strict=True):
                if repeated := header.keys() & found.keys():
                    raise CheckpointError(
                        f"{quoted(min(repeated))} is in {shard} and in another shard. Remove the other checkpoint's "
                        "files."
                    )
                found |= header
        if any(name.startswith("blk.") for name in found):
            raise CheckpointError(f"{self.path} is not in the format of transformers. {_instead(found)}")
        return found

    def download(self) -> None:
        """Make sure that the weights are on disk."""


class Repository(Folder):
    """A Hub repository at one revision, whose small files are in the cache."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._reaching():
            self.sizes = {file.path: getattr(file, "size", 0) for file in hub.list_repo_tree(name)}
            if "config.json" not in self.sizes:
                raise CheckpointError(f"{name} has no config.json. {_instead(self.sizes)}")
            super().__init__(Path(hub.hf_hub_download(name, "config.json")).parent)
            for file in sorted({*SMALL_FILES, *SCHEME_FILES} & self.sizes.keys()):
                hub.hf_hub_download(name, file, revision=self.path.name)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except HybridMoeError:
            raise
        except hub_errors.GatedRepoError:
            raise CheckpointError(
                f"{self.name} is gated. Accept its terms on the Hub, then run `hf auth login`."
            ) from None
        except hub_errors.RepositoryNotFoundError:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a model on the Hub. Check the name; if it is private, run `hf "
                "auth login`."
            ) from None
        except Exception as error:  # the Hub's client raises the types of whichever transport it uses
            raise CheckpointError(
                f"{self.name} is not a folder, and downloading it failed: {one_line(error)}. Check the name and the "
                "network, then run again; finished files are kept."
            ) from None

    def _files(self) -> Iterable[str]:
        return self.sizes

    def _header(self, shard: str) -> dict[str, Entry]:
        if (self.path / shard).exists():
            return super()._header(shard)
        with self._reaching():
            if shard not in self.sizes:
                if "/" not in shard:
                    raise CheckpointError(f"{self.name} lacks {shard}, which its index names. Use a complete copy.")
                self.sizes[shard] = hub.get_paths_info(self.name, shard, revision=self.path.name)[0].size  # type: ignore[union-attr]
            tensors = hub.parse_safetensors_file_metadata(self.name, shard, revision=self.path.name).tensors
        header = {name: dataclasses.asdict(info) for name, info in tensors.items()}
        return shards.entries(self.path / shard, header, self.sizes[shard])

    def download(self) -> None:
        missing = [shard for shard in self.shards if not (self.path / shard).exists()]
        needed, free = sum(self.sizes[shard] for shard in missing), shutil.disk_usage(self.path).free
        if needed > free:
            raise CheckpointError(
                f"{self.name} needs {size(needed)} of disk, and {self.path} has {size(free)} free. "
                "Free some, or set HF_HOME to a folder on a larger disk."
            )
        if missing:
            log.info("Downloading %s of weights from %s", size(needed), self.name)
            with self._reaching():
                hub.snapshot_download(self.name, revision=self.path.name, allow_patterns=missing)


def _cached(name: str) -> Folder | None:
    """A complete copy in the Hub's cache, which then needs no network."""
    config = hub.try_to_load_from_cache(name, "config.json")
    if isinstance(config, str):
        folder = Folder(Path(config).parent)
        with contextlib.suppress(CheckpointError):
            if all((folder.path / shard).exists() for shard in folder.shards):
                return folder
    return None


def locate(model: str) -> Folder:
    path = Path(model).expanduser()
    with contextlib.suppress(OSError):  # a name too long for a path
        if path.is_dir():
            if not (path / "config.json").exists():
                raise CheckpointError(f"{path / 'config.json'} is missing. {_instead(f.name for f in path.iterdir())}")
            return Folder(path)
        if path.exists():
            own = path.suffix in (".json", ".safetensors")
            fix = "Give the folder that holds config.json and the safetensors files." if own else _instead([path.name])
            raise CheckpointError(f"{model} is a file. {fix}")
    if not re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", model):
        raise CheckpointError(
            f"There is no folder {quoted(model)}. Give a checkpoint's folder, or a Hub id: owner/name."
        )
    return _cached(model) or Repository(model)
