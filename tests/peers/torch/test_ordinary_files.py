"""Files as training code really saves them."""

import collections
import dataclasses
import datetime
import enum
import functools
import gzip
import json
import pickle
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import reshard
from tests.support.values import read_values

TABLE = torch.arange(80.0).reshape(20, 4)
KEY = "model.embed_tokens.weight"
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Config:
    class Mode(enum.Enum):
        FAST = 1

    rate: float
    held: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


class ByKeyword(int):
    def __new__(cls, *, number):
        return super().__new__(cls, number)

    def __getnewargs_ex__(self):
        return (), {"number": int(self)}


@dataclasses.dataclass
class WithSetter:
    number: int

    def __reduce__(self):
        return WithSetter, (0,), self.number, None, None, put


def put(owner, state):
    owner.number = state


class Marked(torch.Tensor):
    pass


def extras():
    return {
        "config": Config(0.1, Config.Mode.FAST),
        "date": datetime.datetime(2024, 5, 1, tzinfo=datetime.timezone.utc),
        "version": torch.__version__,
        "deque": collections.deque([1, 2], maxlen=5),
        "counts": collections.defaultdict(list, {(1, (2, 3)): [4], Config.Mode.FAST: 2}),
        "plain": [range(3), bytearray(b"ab"), 1j, Pair(1, 2), Slotted(3), ByKeyword(number=4)],
        "setter": WithSetter(number=7),
    }


def table_of(path, key):
    return torch.from_numpy(read_values(path, table={"t": key})["t"]["parameters"])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_unknown_objects_are_carried_over(tmp_path, protocol):
    loop = ([],)
    loop[0].append(loop)
    others = {"loss": torch.nn.MSELoss(reduction="sum"), "meta": torch.empty(3, 4, device="meta")}
    others |= {"array": np.arange(5), "generator": np.random.default_rng(3), "loop": loop}
    others |= {"call": functools.partial(torch.add, other=torch.ones(2))}
    others |= {"sets": [{1, 2}, frozenset("ab"), set()]}
    torch.save({"w": TABLE, "extras": extras(), **others}, tmp_path / "in.pt", pickle, protocol)
    flags = {"table": "t=w", "resize": "t=15", "verify": True}
    assert reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", **flags).verification.ok
    result = torch.load(tmp_path / "out.pt", weights_only=False)
    assert torch.equal(result["w"], TABLE[:15])
    assert repr(result["extras"]) == repr(extras())
    # Equal sets may print in different orders.
    assert [(type(each), each) for each in result["sets"]] == [(type(s), s) for s in others["sets"]]
    assert (result["loss"].reduction, result["meta"].is_meta) == ("sum", True)
    assert result["array"].tolist() == list(range(5))
    assert result["generator"].random() == np.random.default_rng(3).random()
    assert result["loop"][0][0] is result["loop"]
    assert result["call"](torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("wrap", "key", "unwrap"),
    [
        (lambda t: Config(0.1, t), "held", lambda saved: saved.held),
        (lambda t: Slotted({"w": t}), "held.w", lambda saved: saved.held["w"]),
        (lambda t: Pair(1, t), "arguments.1", lambda saved: saved.right),
        (lambda t: collections.deque([t]), "0", lambda saved: saved[0]),
        (
            lambda t: torch.nn.Sequential(torch.nn.Embedding.from_pretrained(t)),
            "0.weight",
            lambda saved: saved(torch.arange(saved[0].num_embeddings)),
        ),
    ],
)
def test_a_table_inside_an_object(tmp_path, wrap, key, unwrap):
    torch.save(wrap(TABLE), tmp_path / "in.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", table={"t": key}, resize="t=15")
    assert torch.equal(unwrap(torch.load(tmp_path / "out.pt", weights_only=False)), TABLE[:15])


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(
    ("make", "word", "mend"),
    [
        (lambda: TABLE.to_sparse(), "to_dense()", torch.Tensor.to_dense),
        (
            lambda: torch.quantize_per_tensor(TABLE, 1, 0, torch.quint8),
            "dequantize()",
            torch.dequantize,
        ),
        (lambda: TABLE.as_subclass(Marked), "Marked", lambda t: t.as_subclass(torch.Tensor)),
        (lambda: torch.empty(20, 4, device="meta"), "meta", lambda _: TABLE),
    ],
)
def test_a_table_that_is_no_plain_tensor_is_refused_by_name(cli, tmp_path, make, word, mend):
    key, source, out = "embedding_bags.a.weight", tmp_path / "in.pt", tmp_path / "out.pt"
    torch.save({key: make(), "embedding_bags.b.weight": TABLE}, source)
    for flags in ([], ["--table", f"t={key}"]):
        status, _, error = cli("convert", source, out, *flags)
        assert (status, word in error) == (2, True), error
    torch.save({key: mend(make())}, source)
    assert torch.equal(table_of(source, key), TABLE)


def test_old_torch_save_is_named_with_a_way_out(cli, tmp_path):
    old, new = tmp_path / "old.bin", tmp_path / "new.pt"
    for protocol in (4, 2):
        torch.save({"w": TABLE}, old, pickle, protocol, _use_new_zipfile_serialization=False)
        status, _, error = cli("inspect", old)
        assert (status, "before 1.6" in error) == (2, True)
    advice = re.search(r"torch\.save\(.*\)", " ".join(error.split()))[0]
    eval(advice, {"torch": torch, "OLD": old, "NEW": new})
    assert torch.equal(table_of(new, "w"), TABLE)


@pytest.mark.parametrize(
    ("name", "data", "word"),
    [
        ("a.pt", pickle.dumps({"w": TABLE}), "plain pickle"),
        ("a.pt", gzip.compress(b"weights"), "gzip"),
        ("a.pt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_an_intact_file_of_another_kind_is_not_called_damaged(cli, tmp_path, name, data, word):
    (tmp_path / name).write_bytes(data)
    status, _, error = cli("inspect", tmp_path / name)
    assert (status, word in error) == (2, True), error


@pytest.fixture
def llama_bins(tmp_path):
    """As transformers saved them before safetensors, which it still loads."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    config.save_pretrained(folder := tmp_path / "llama")
    state = transformers.LlamaForCausalLM(config).state_dict()
    homes = {key: f"pytorch_model-0000{n % 3 + 1}-of-00003.bin" for n, key in enumerate(state)}
    for name in set(homes.values()):
        torch.save({key: t for key, t in state.items() if homes[key] == name}, folder / name)
    index = {"metadata": {"total_size": 0}, "weight_map": homes}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    return folder, state


def test_a_set_of_bins_is_read_and_rewritten(llama_bins, tmp_path):
    folder, state = llama_bins
    for path in (folder, *folder.glob("pytorch_model*")):
        assert torch.equal(table_of(path, KEY), state[KEY])
    flags = {"table": {"t": KEY}, "row_map": {"t": np.arange(20)[::-1]}, "verify": True}
    for _ in range(2):
        assert reshard.convert(folder, tmp_path / "out", overwrite=True, **flags).verification.ok
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(model.state_dict(), state | {KEY: state[KEY].flip(0)})


def test_a_shard_is_not_its_set(llama_bins, cli):
    folder, state = llama_bins
    (folder / "pytorch_model.bin.index.json").unlink()
    shard = folder / "pytorch_model-00001-of-00003.bin"
    status, _, error = cli("inspect", shard)
    assert (status, "one of 3 shards" in error) == (2, True)
    assert cli("inspect", folder)[0] == 3
    assert torch.equal(table_of(shard.rename(folder / "words.bin"), KEY), state[KEY])


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_trainers_run_means_its_latest_finished_step(tmp_path, name):
    for step in (500, 1000, 1500):
        (folder := tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
        (torch.save if name.endswith("bin") else save_file)({KEY: TABLE + step}, folder / name)
        for other in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
            torch.save({}, folder / other)
        if step < 1500:
            (folder / "trainer_state.json").write_text("{}")
    assert torch.equal(table_of(tmp_path / "run", KEY), TABLE + 1000)
    flags = {"table": {"t": KEY}, "resize": "t=9"}
    report = reshard.convert(tmp_path / "run", f"{tmp_path}/out/", **flags)
    assert "checkpoint-1000, the latest" in report.warnings[0]
    assert not (tmp_path / "out/optimizer.pt").exists()


@pytest.mark.parametrize("last", [False, True])
def test_a_lightning_run_means_its_latest_checkpoint(tmp_path, last):
    names = {"version_9": ["epoch=50-step=5000"], "version_10": ["epoch=9-step=900"]}
    names["version_10"] += ["epoch=10-step=1000", *["last"] * last]
    for version, files in names.items():
        (folder := tmp_path / "lightning_logs" / version / "checkpoints").mkdir(parents=True)
        for number, name in enumerate(files):
            torch.save({"state_dict": {"w": TABLE + number}}, folder / f"{name}.ckpt")
    (tmp_path / "lightning_logs/version_11").mkdir()
    for path in (folder, *folder.parents[:3]):
        assert torch.equal(table_of(path, "state_dict.w"), TABLE + 1 + last)
    torch.save({}, folder / "last-v1.ckpt")
    with pytest.raises(reshard.RefusedError, match="several runs"):
        reshard.open(folder)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["script.pt", "exported.pt2"])
def test_an_exported_model_is_named_with_a_way_out(cli, tmp_path, name):
    model, ids, path = torch.nn.Embedding.from_pretrained(TABLE), torch.arange(3), tmp_path / name
    if name == "script.pt":
        torch.jit.trace(model, ids).save(path)
    else:
        torch.export.save(torch.export.export(model, (ids,)), path)
    status, _, error = cli("inspect", path)
    assert (status, "its state dict" in " ".join(error.split())) == (2, True), error
    loaded = torch.jit.load(path) if name == "script.pt" else torch.export.load(path).module()
    torch.save(loaded.state_dict(), tmp_path / "state.pt")
    assert torch.equal(table_of(tmp_path / "state.pt", "weight"), TABLE)


class Member:
    def __init__(self):
        self.group = {self}


def test_an_object_that_cannot_be_written_again_is_refused_with_a_way_out(tmp_path):
    torch.save({"group": Member().group, "w": TABLE}, source := tmp_path / "in.pt")
    with pytest.raises(reshard.RefusedError, match=r"made from itself.*--format"):
        reshard.convert(source, tmp_path / "out.pt", table="t=w")
    reshard.convert(source, tmp_path / "out.safetensors", table="t=w")
    assert torch.equal(load_file(tmp_path / "out.safetensors")["w"], TABLE)
