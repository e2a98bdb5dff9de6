"""`--with-dense` from one PyTorch job to another, whose optimizers only number their state."""

import pytest
import torch

import reshard

IDS = torch.arange(13)


def by_rank(model):
    """The usual split, which spares the vectors their weight decay."""
    parameters = list(model.parameters())
    vectors = {"params": [each for each in parameters if each.ndim < 2], "weight_decay": 0}
    return [{"params": [each for each in parameters if each.ndim > 1]}, vectors]


class Job(torch.nn.Module):
    def __init__(self, steps, names=("left", "right"), groups=by_rank):
        super().__init__()
        torch.manual_seed(steps)
        self.emb = torch.nn.Embedding(len(IDS), 4)
        for name in names:
            self.add_module(name, torch.nn.Linear(4, 4))
        self.optimizer, self.steps = torch.optim.AdamW(groups(self), 0.05), steps
        self.losses(steps)

    def losses(self, steps):
        found = []
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = (self.right(self.left(self.emb(IDS)).tanh())[:, 0] - IDS.sin()).square().mean()
            loss.backward()
            self.optimizer.step()
            found.append(loss.item())
        return found

    def save(self, path):
        counts = {"epoch": self.steps, "args": {"steps": self.steps}}
        counts["loops"] = {"fit_loop": {"epoch_progress": {"total": {"completed": self.steps}}}}
        torch.save(
            {"model": self.state_dict(), "optim": self.optimizer.state_dict()} | counts, path
        )
        return path


def cross(source, host, folder):
    """Returns the report's codes, and the result, which the host has loaded."""
    flags = {"into": host.save(folder / "host.pt"), "with_dense": True, "verify": True}
    report = reshard.convert(source.save(folder / "source.pt"), folder / "out.pt", **flags)
    assert report.verification.ok
    result = torch.load(folder / "out.pt")
    host.load_state_dict(result["model"])
    host.optimizer.load_state_dict(result["optim"])
    return {remark.code for remark in report.remarks}, result


def test_the_same_groups_train_on_alike_with_the_loops_own_counts(tmp_path):
    source, host = Job(5), Job(1)
    codes, result = cross(source, host, tmp_path)
    assert "optimizer-order" in codes and "dense-state-unfilled" not in codes
    assert host.losses(4) == source.losses(4)
    assert (result["epoch"], result["args"]) == (5, {"steps": 1})
    assert result["loops"]["fit_loop"]["epoch_progress"]["total"] == {"completed": 5}


def right_first(model):
    return [
        {"params": [*model.emb.parameters(), *model.right.parameters()]},
        {"params": model.left.parameters()},
    ]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"names": ("right", "left")}),
        ({"groups": right_first}, {"groups": torch.nn.Module.named_parameters}),
        ({"groups": right_first}, {"groups": torch.nn.Module.parameters}),
    ],
)
def test_state_does_not_pair_by_numbers_that_may_mean_other_weights(tmp_path, ours, theirs):
    source, host = Job(5, **ours), Job(1, **theirs)
    before = host.optimizer.state[host.left.weight]["exp_avg"].clone()
    assert "dense-state-unfilled" in cross(source, host, tmp_path)[0]
    assert torch.equal(host.optimizer.state[host.left.weight]["exp_avg"], before)
    assert torch.equal(host.left.weight, source.left.weight)


@pytest.fixture
def averaged(tmp_path):
    """A file with a model and its moving average, and both of those."""
    model = torch.nn.ModuleDict({"emb": torch.nn.Embedding(13, 4), "out": torch.nn.Linear(4, 1)})
    average = torch.optim.swa_utils.AveragedModel(model)
    for parameter in average.parameters():
        torch.nn.init.normal_(parameter)
    torch.save({"model": model.state_dict(), "ema": average.state_dict()}, tmp_path / "both.pt")
    return tmp_path / "both.pt", model, average.module


def test_an_average_moves_with_its_table_and_gets_its_new_rows(averaged, tmp_path):
    flags = {"table": "t=model.emb.weight", "row_map": {"t": [5, -1, 0]}, "strict": True}
    flags["allow"] = "few-rows-kept"
    assert reshard.convert(averaged[0], tmp_path / "out.pt", verify=True, **flags).verification.ok
    result = torch.load(tmp_path / "out.pt")
    table, average = result["model"]["emb.weight"], result["ema"]["module.emb.weight"]
    assert torch.equal(average[[0, 2]], averaged[2].emb.weight[[5, 0]])
    assert torch.equal(average[1], table[1]) and table[1].all()


@pytest.mark.parametrize(
    ("key", "dense", "warnings"),
    [("ema.module", None, 1), ("ema.module", "ema.module.*=*", 0), ("model", None, 0)],
)
def test_a_table_of_one_copy_beside_weights_of_another_is_warned_of(
    averaged, tmp_path, key, dense, warnings
):
    torch.save(averaged[1].state_dict(), host := tmp_path / "host.pt")
    flags = {
        "table": f"t={key}.emb.weight",
        "key": "emb.weight",
        "dense": dense,
        "drop_slots": True,
    }
    report = reshard.convert(averaged[0], tmp_path / "out.pt", into=host, with_dense=True, **flags)
    assert [remark.code for remark in report.remarks].count("two-models") == warnings
    source = averaged[2] if dense else averaged[1]
    assert torch.equal(torch.load(tmp_path / "out.pt")["out.weight"], source.out.weight)
