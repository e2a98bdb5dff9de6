"""Whole torch.optim jobs: save, convert, load, and train on beside a job that never moved."""

import random

import numpy as np
import pytest
import torch
import transformers.optimization
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import reshard
from tests.support.values import read_values

OPTIMIZERS = {
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.1),
    "adam": lambda parameters: torch.optim.Adam(parameters, lr=0.1),
    "amsgrad": lambda parameters: torch.optim.AdamW(parameters, lr=0.1, amsgrad=True),
    "sparse_adam": lambda parameters: torch.optim.SparseAdam(parameters, lr=0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
}
FACTORED = {
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters, lr=0.1),
    "transformers": transformers.optimization.Adafactor,
    "with_momentum": lambda parameters: transformers.optimization.Adafactor(parameters, beta1=0.9),
    "rowwise": lambda parameters: RowWiseAdagrad(parameters, initial_accumulator_value=0.25),
}


class Job:
    """`order` is that in which the optimizer gets the tables, and so numbers them."""

    def __init__(self, shapes, optimizer, order=None, named=False):
        sparse = optimizer == "sparse_adam"
        self.model = torch.nn.ModuleDict(
            {name: torch.nn.Embedding(*shape, sparse=sparse) for name, shape in shapes.items()}
        )
        self.model["dense"] = torch.nn.Linear(1, 1)
        self.tables = list(shapes)
        listed = [(f"{name}.weight", self.model[name].weight) for name in order or shapes]
        self.optimizers = {
            "optimizer": OPTIMIZERS[optimizer](listed if named else [p for _, p in listed]),
            "dense_optimizer": torch.optim.Adam(self.model["dense"].parameters()),
        }

    def train(self, batches):
        for ids in batches:
            self.model.zero_grad()
            pooled = [self.model[name](torch.tensor(ids[name])).sin().sum() for name in self.tables]
            self.model["dense"](sum(pooled).reshape(1)).square().backward()
            for optimizer in self.optimizers.values():
                optimizer.step()
        return self

    def save(self, path):
        state = {name: part.state_dict() for name, part in self.optimizers.items()}
        torch.save({"model": self.model.state_dict(), **state}, path)
        return path

    def load(self, path):
        state = torch.load(path)
        self.model.load_state_dict(state["model"])
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state[name])
        return self

    def values(self, name):
        weight = self.model[name].weight
        state = self.optimizers["optimizer"].state[weight]
        return {"weight": weight.detach()} | {n: t for n, t in state.items() if n != "step"}


def batches(choose, ids, count=3):
    return [{name: choose.sample(list(ids[name]), 6) for name in ids} for _ in range(count)]


def trained(shapes, optimizer, **options):
    ids = {name: range(rows) for name, (rows, _) in shapes.items()}
    return Job(shapes, optimizer, **options).train(batches(random.Random(0), ids, 6))


def table_flags(shapes):
    return {name: f"model.{name}.weight" for name in shapes}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_kept_rows_train_on_as_if_they_never_moved(tmp_path, optimizer, seed):
    choose = random.Random(f"{optimizer}{seed}")
    torch.manual_seed(seed)
    names = choose.sample(["user", "item", "ad", "zip"], choose.randint(1, 3))
    # Where tables have one shape, only the parameters' names or --slot tell whose state is whose.
    proof = ["shape", "shape", "names", "flags"][seed % 4]
    rows = choose.sample(range(12, 40), 3) if proof == "shape" else [20] * 3
    shapes = {name: (count, 4) for name, count in zip(names, rows, strict=False)}
    options = {"order": choose.sample(names, len(names)), "named": proof == "names"}
    stayed = trained(shapes, optimizer, **options)
    flags = {"table": table_flags(shapes), "resize": {}, "row_map": {}}
    if proof == "flags":
        flags["slot"] = [
            f"{name}:{slot_of(state, optimizer)}=optimizer.state.{number}.{state}"
            for number, name in enumerate(options["order"])
            for state in stayed.values(name).keys() - {"weight"}
        ]
    maps = {}
    for name, (count, _) in shapes.items():
        if choose.random() < 0.5:
            maps[name] = [*range(count), *[-1] * choose.randint(1, 9)]
            flags["resize"][name] = len(maps[name])
        else:
            maps[name] = choose.sample([*range(count), -1, -1], count - choose.randint(0, 2))
            flags["row_map"][name] = maps[name]
    source = stayed.save(tmp_path / "in.pt")
    assert reshard.convert(source, tmp_path / "out.pt", verify=True, **flags).verification.ok

    new_shapes = {name: (len(maps[name]), 4) for name in shapes}
    moved = Job(new_shapes, optimizer, **options).load(tmp_path / "out.pt")
    old_ids = batches(choose, {name: sorted(set(maps[name]) - {-1}) for name in shapes})
    stayed.train(old_ids)
    moved.train([{t: [maps[t].index(i) for i in ids[t]] for t in ids} for ids in old_ids])
    for name, row_map in maps.items():
        row_map = torch.tensor(row_map)
        before, after = stayed.values(name), moved.values(name)
        assert before.keys() == after.keys()
        for state, cells in after.items():
            # Vectorized kernels round by a cell's position, which has changed.
            torch.testing.assert_close(cells[row_map >= 0], before[state][row_map[row_map >= 0]])
            assert state == "weight" or not cells[row_map < 0].any()
    assert torch.allclose(moved.model["dense"].weight, stayed.model["dense"].weight)


def slot_of(state, optimizer):
    known = {"sum": "accumulators", "exp_avg": "momenta", "exp_avg_sq": "velocities"}
    return state if optimizer == "amsgrad" else known.get(state, state)


def test_numbered_state_reaches_sparsecore(tmp_path):
    shapes = {"user": (20, 4), "item": (30, 4), "ad": (20, 8)}
    job = trained(shapes, "adam", order=["ad", "user", "item"])
    flags = {"table": table_flags(shapes), "format": "tf", "to": "v5p-8"}
    reshard.convert(job.save(tmp_path / "in.pt"), tmp_path / "out", **flags)
    for name, slots in read_values(tmp_path / "out").items():
        np.testing.assert_array_equal(slots["momenta"], job.values(name)["exp_avg"])
        np.testing.assert_array_equal(slots["velocities"], job.values(name)["exp_avg_sq"])


@pytest.mark.parametrize("order", [["item", "user"], ["item"]])
def test_a_shape_that_two_parameters_have_proves_nothing(tmp_path, order):
    source = trained({"user": (20, 4), "item": (20, 4)}, "adam", order=order).save(
        tmp_path / "in.pt"
    )
    assert list(read_values(source, table="user=model.user.weight")["user"]) == ["parameters"]
    flags = {"table": "user=model.user.weight", "resize": "user=25"}
    assert "--slot" in "".join(reshard.convert(source, tmp_path / "out.pt", **flags).warnings)


def test_state_that_is_edited_as_a_table_gets_a_warning_with_a_way_out(tmp_path):
    source = trained({"w": (20, 4)}, "adam").save(tmp_path / "in.pt")
    keys = {"m": "optimizer.state.0.exp_avg", "v": "optimizer.state.0.exp_avg_sq"}
    flags = {"table": keys | {"w": "model.w.weight"}, "resize": dict.fromkeys("wmv", 30)}
    warnings = reshard.convert(source, tmp_path / "bad.pt", **flags).warnings
    assert sum("--slot" in warning for warning in warnings) == 2
    slots = [f"w:momenta={keys['m']}", f"w:velocities={keys['v']}"]
    reshard.convert(
        source, tmp_path / "out.pt", table="w=model.w.weight", resize="w=30", slot=slots
    )
    job = Job({"w": (30, 4)}, "adam").load(tmp_path / "out.pt").train([{"w": list(range(30))}])
    assert job.model["w"].weight.isfinite().all()


def test_into_replaces_numbered_state_too(tmp_path):
    shapes = {"user": (20, 4), "item": (30, 4)}
    ours, host = trained(shapes, "adagrad"), trained(shapes, "adagrad", order=["item", "user"])
    flags = {"into": host.save(tmp_path / "host.pt"), "key": "model.{table}.weight", "verify": True}
    source, out = ours.save(tmp_path / "in.pt"), tmp_path / "out.pt"
    assert reshard.convert(source, out, table=table_flags(shapes), **flags).verification.ok
    host.load(out)
    for name in shapes:
        torch.testing.assert_close(host.values(name), ours.values(name), rtol=0, atol=0)


def test_a_renamed_table_says_that_its_key_stays_and_key_moves_it(tmp_path):
    job = trained({"user": (20, 4)}, "adam")
    source, flags = job.save(tmp_path / "in.pt"), {"table": "user=model.user.weight"}
    report = reshard.convert(source, tmp_path / "stays.pt", rename="user=buyer", **flags)
    assert "Table 'buyer' keeps its key, 'model.user.weight'. --key" in "".join(report.changes)
    Job({"user": (20, 4)}, "adam").load(tmp_path / "stays.pt")
    flags |= {"rename": "user=buyer", "key": "model.{table}.weight", "verify": True}
    assert reshard.convert(source, tmp_path / "moves.pt", **flags).verification.ok
    moved = Job({"buyer": (20, 4)}, "adam").load(tmp_path / "moves.pt")
    torch.testing.assert_close(moved.values("buyer"), job.values("user"), rtol=0, atol=0)


def test_dropped_state_is_said_to_need_a_new_optimizer(tmp_path):
    job = trained({"user": (20, 4)}, "adam")
    flags = {"table": "user=model.user.weight", "drop_slots": True}
    report = reshard.convert(job.save(tmp_path / "in.pt"), tmp_path / "out.pt", **flags)
    assert "start a new optimizer" in "".join(report.warnings)
    Job({"user": (20, 4)}, "adam").model.load_state_dict(torch.load(tmp_path / "out.pt")["model"])


def test_state_that_cannot_follow_its_rows_needs_consent(tmp_path):
    table = torch.nn.Embedding(9, 4, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), momentum=0.9)
    table(torch.arange(5)).sum().backward()
    optimizer.step()
    torch.save({"model": table.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "in.pt")
    flags = {"table": "t=model.weight", "row_map": {"t": list(range(9))[::-1]}}
    with pytest.raises(reshard.RefusedError, match="--drop-slots"):
        reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", **flags)
    reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", drop_slots=True, **flags)
    assert torch.equal(torch.load(tmp_path / "out.pt")["model"]["weight"], table.weight.flip(0))


@pytest.mark.parametrize("optimizer", FACTORED)
def test_state_with_a_value_for_each_row_follows_its_rows(tmp_path, monkeypatch, optimizer):
    monkeypatch.setitem(OPTIMIZERS, optimizer, FACTORED[optimizer])
    shapes, choose = {"user": (20, 4), "item": (30, 4)}, random.Random(1)
    stayed = trained(shapes, optimizer, order=["item", "user"])
    maps = {name: choose.sample(range(rows), rows) for name, (rows, _) in shapes.items()}
    flags = {"table": table_flags(shapes), "row_map": maps, "verify": True}
    report = reshard.convert(stayed.save(tmp_path / "in.pt"), tmp_path / "mapped.pt", **flags)
    assert (report.verification.ok, report.warnings) == (True, [])
    # The result's record finds the tables and their state again.
    assert reshard.convert(
        tmp_path / "mapped.pt", tmp_path / "out.pt", resize="user=30", verify=True
    ).verification.ok
    grown = Job(shapes | {"user": (30, 4)}, optimizer, order=["item", "user"])
    for name, cells in grown.load(tmp_path / "out.pt").values("user").items():
        if name != "weight" and np.shape(cells)[:1] == (30,):
            assert (cells[20:] == (0.25 if name == "sum" else 0)).all()
    assert grown.train([{"user": [29], "item": [0]}]).model["user"].weight.isfinite().all()

    moved = Job(shapes, optimizer, order=["item", "user"]).load(tmp_path / "mapped.pt")
    old_ids = batches(choose, maps)
    stayed.train(old_ids)
    moved.train([{t: [maps[t].index(i) for i in ids[t]] for t in ids} for ids in old_ids])
    for name, row_map in maps.items():
        torch.testing.assert_close(moved.model[name].weight, stayed.model[name].weight[row_map])


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_fresh_slots_stay_out_of_the_models_state_dict(tmp_path, has_optimizer):
    model = torch.nn.ModuleDict({"words": torch.nn.Embedding(20, 4)})
    optimizer = torch.optim.Adafactor(model.parameters())
    model["words"](torch.arange(5)).sum().backward()
    optimizer.step()
    rest = {"optimizer": optimizer.state_dict()} if has_optimizer else {}
    torch.save({"model": model.state_dict(), **rest}, tmp_path / "in.pt")
    flags = {"table": "w=model.words.weight", "optimizer": "adam", "verify": True}
    assert reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", **flags).verification.ok
    model.load_state_dict(torch.load(tmp_path / "out.pt")["model"])
    assert set(read_values(tmp_path / "out.pt")["w"]) == {"parameters", "momenta", "velocities"}


def test_a_bare_state_dict_has_no_room_for_fresh_slots(tmp_path):
    torch.save((table := torch.nn.Embedding(20, 4)).state_dict(), source := tmp_path / "in.pt")
    flags = {"table": "w=weight", "optimizer": "adam"}
    with pytest.raises(reshard.RefusedError, match="another --format") as refusal:
        reshard.convert(source, tmp_path / "out.pt", **flags)
    assert refusal.value.code == "no-place-for-slots"
    reshard.convert(source, tmp_path / "out", format="dcp", **flags)
    np.testing.assert_array_equal(
        read_values(tmp_path / "out")["w"]["parameters"], table.weight.detach()
    )


def test_a_job_that_was_saved_whole(tmp_path):
    job = trained({"user": (20, 4), "item": (20, 4)}, "adam", order=["item", "user"])
    torch.save(job, tmp_path / "in.pt")
    flags = {"table": "user=model.user.weight", "resize": "user=25", "verify": True}
    assert reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", **flags).verification.ok
    moved, ids = torch.load(tmp_path / "out.pt", weights_only=False), {"user": [3], "item": [4]}
    assert moved.model["user"].num_embeddings == 25
    job.train([ids])
    for state, cells in moved.train([ids]).values("user").items():
        torch.testing.assert_close(cells[:20], job.values("user")[state])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_state_that_is_found_by_name_cannot_follow_a_new_key(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    bags = torch.nn.ModuleDict({"user": torch.nn.Embedding(9, 4)})
    model = torch.nn.ModuleDict({"embedding_bags": bags})
    optimizer = torch.optim.Adam(model.parameters())
    bags["user"](torch.arange(9)).square().sum().backward()
    optimizer.step()
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    torch.save(state, tmp_path / "in.pt")
    with pytest.raises(reshard.RefusedError, match="--drop-slots"):
        reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", rename="user=buyer")
    reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", rename="user=buyer", drop_slots=True)
    result = torch.load(tmp_path / "out.pt")["model"]
    assert torch.equal(result["embedding_bags.buyer.weight"], bags["user"].weight)


def test_adagrads_own_initial_value_is_pointed_out(tmp_path):
    def make(rows):
        table = torch.nn.Embedding(rows, 4)
        return table, torch.optim.Adagrad(table.parameters(), initial_accumulator_value=0.25)

    torch.save([part.state_dict() for part in make(9)], source := tmp_path / "in.pt")
    flags = {"table": "t=0.weight", "resize": "t=12"}
    (warning,) = reshard.convert(source, tmp_path / "zeros.pt", **flags).warnings
    advice = warning.split("--slot-init ")[1].split()[0]
    assert not reshard.convert(source, tmp_path / "out.pt", slot_init=advice, **flags).warnings
    state = torch.load(tmp_path / "out.pt")[1]["state"][0]
    assert torch.equal(state["sum"], make(12)[1].state_dict()["state"][0]["sum"])


def test_the_state_of_a_bare_layer_is_not_a_tables(tmp_path):
    state = {"state": {"weight": {"exp_avg": torch.ones(3, 2), "exp_avg_sq": torch.ones(3, 2)}}}
    model = {"embedding_bags.user.weight": torch.ones(9, 4), "dense.weight": torch.ones(3, 2)}
    torch.save({"model": model, "dense_optimizer": state}, tmp_path / "in.pt")
    assert list(read_values(tmp_path / "in.pt")["user"]) == ["parameters"]


def test_numbered_row_wise_state_is_not_left_behind_unsaid(tmp_path):
    def save(*shapes):
        model = torch.nn.ModuleList(torch.nn.Embedding(*shape) for shape in shapes)
        optimizer = RowWiseAdagrad(model.parameters())
        torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, source)

    source = tmp_path / "in.pt"
    flags = {"table": "t=model.0.weight", "row_map": {"t": list(range(9))[::-1]}}
    save((9, 4), (7, 4))
    with pytest.raises(reshard.RefusedError, match="row-wise Adagrad"):
        reshard.convert(source, tmp_path / "out.safetensors", **flags)
    save((9, 4), (9, 8))
    (warning,) = reshard.convert(source, tmp_path / "out.pt", **flags).warnings
    assert "'optim.state.0.sum', 'optim.state.1.sum'" in warning


def test_into_names_state_that_it_cannot_place(tmp_path):
    host = trained({"user": (20, 4), "item": (20, 4)}, "adagrad").save(tmp_path / "host.pt")
    torch.save({"embeddings.user.weight": torch.rand(20, 4)}, tmp_path / "in.pt")
    flags = {"into": host, "key": "model.user.weight"}
    warnings = reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", **flags).warnings
    assert "optimizer.state.0.sum" in "".join(warnings)


def test_slot_does_not_overrule_what_the_host_proves(tmp_path):
    shapes = {"user": (20, 4), "item": (20, 4)}
    ours, host = trained(shapes, "adagrad"), Job(shapes, "adagrad", ["item", "user"], named=True)
    flags = {"into": host.save(tmp_path / "host.pt"), "table": table_flags(shapes), "verify": True}
    flags["slot"] = [f"{t}:accumulators=optimizer.state.{n}.sum" for n, t in enumerate(shapes)]
    source, out = ours.save(tmp_path / "in.pt"), tmp_path / "out.pt"
    assert reshard.convert(source, out, **flags).verification.ok
    for name in shapes:
        assert torch.equal(host.load(out).values(name)["sum"], ours.values(name)["sum"])


def test_tables_that_swap_keys_keep_their_numbers_and_say_so(tmp_path):
    shapes = {"user": (20, 4), "item": (20, 4)}
    job, out = trained(shapes, "adam"), tmp_path / "out.pt"
    flags = {"table": table_flags(shapes), "key": "model.{table}.weight"}
    flags["rename"] = {"user": "item", "item": "user"}
    warnings = reshard.convert(job.save(tmp_path / "in.pt"), out, **flags).warnings
    assert "where it gave 'model.user.weight'" in "".join(warnings)
    moved = Job(shapes, "adam", order=["item", "user"]).load(out)
    torch.testing.assert_close(moved.values("item"), job.values("user"), rtol=0, atol=0)


@pytest.mark.parametrize("named", [False, True])
def test_an_added_table_needs_a_new_optimizer(tmp_path, named):
    shapes = {"user": (20, 4), "item": (30, 4)}
    stayed, result = trained(shapes, "adam", named=named), tmp_path / "out.pt"
    flags = {"table": table_flags(shapes), "add": "ad=12x4", "key": "model.{table}.weight"}
    report = reshard.convert(stayed.save(tmp_path / "in.pt"), result, verify=True, **flags)
    assert "start a new optimizer" in "".join(report.warnings)
    moved, state = Job(shapes | {"ad": (12, 4)}, "adam", named=named), torch.load(result)
    with pytest.raises(ValueError, match="doesn't match the size"):
        moved.optimizers["optimizer"].load_state_dict(state["optimizer"])
    moved.model.load_state_dict(state["model"])
    assert all(torch.equal(moved.model[t].weight, stayed.model[t].weight) for t in shapes)
