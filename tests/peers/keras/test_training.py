"""A keras-rs job that trains, moves and trains on has the losses of one that never moved."""

import dataclasses

import pytest

# It chooses Keras's backend, so it comes first.
from tests.peers.keras.job import TABLES, Job  # isort: skip

import keras

import reshard
from reshard.adapter.keras_rs import RecordLayouts, restore_model
from tests.support import cpu_sparsecore
from tests.support.training import (
    STEPS_AFTER,
    STEPS_BEFORE,
    Refresh,
    assert_other_losses,
    assert_same_losses,
    batches,
)

REFRESH = Refresh("item", TABLES["item"][0])
OPTIMIZERS = {"adagrad": keras.optimizers.Adagrad, "adam": keras.optimizers.Adam}


@pytest.fixture(scope="module", autouse=True)
def kernels():
    with cpu_sparsecore.kernels(), cpu_sparsecore.tpu_formats():
        yield


class Ranker(keras.Model):
    def __init__(self, job):
        super().__init__(name="ranker")
        self.embedding, self.head = job.layer(), keras.layers.Dense(1, name="head")
        self.embedding.build(dict.fromkeys(job.tables, (job.batch, 2)))

    def get_config(self):
        return {"name": self.name}

    def call(self, inputs):
        activations = keras.ops.concatenate(keras.tree.flatten(self.embedding(inputs)), axis=1)
        return self.head(keras.ops.tanh(activations))[:, 0]


class Run:
    def __init__(self, job):
        self.job = job
        with job.machine():
            self.model = Ranker(job)
            ids, _ = next(batches(TABLES, job.batch, 0, 1))
            self.model(self.model.embedding.preprocess(ids))
        self.model.compile(
            keras.optimizers.Adam(0.01, name="adam"), keras.losses.MeanSquaredError()
        )
        self.model.optimizer.build(self.model.trainable_variables)

    def train(self, count, translate=lambda ids: ids):
        """Goes on from the optimizer's own step, and returns the losses."""
        model, losses = self.model, []
        with self.job.machine():
            for ids, labels in batches(
                TABLES, self.job.batch, int(model.optimizer.iterations), count
            ):
                model.reset_metrics()
                inputs = model.embedding.preprocess(translate(ids))
                losses.append(float(model.train_on_batch(inputs, labels)))
        return losses

    def load(self, path):
        """With Keras's own loader."""
        with self.job.machine():
            self.model.load_weights(path)
        return self


@dataclasses.dataclass
class Unmoved:
    job: Job
    path: object
    layouts: object
    later_losses: list


@pytest.fixture(scope="module", params=OPTIMIZERS)
def unmoved(request, tmp_path_factory):
    keras.utils.set_random_seed(0)
    run = Run(Job(optimizer=OPTIMIZERS[request.param](0.1), batch=96))
    run.train(STEPS_BEFORE)
    folder = tmp_path_factory.mktemp("run")
    run.model.save_weights(path := folder / f"m-{STEPS_BEFORE}.weights.h5")
    reshard.export_layouts(run.model.embedding, layouts := folder / "layouts.pbtxt")
    return Unmoved(run.job, path, layouts, run.train(STEPS_AFTER))


def refreshed(job):
    return job.but(devices=8, cores=2, tables=TABLES | {"item": (REFRESH.new_rows, 8)})


def test_after_a_conversion(unmoved, tmp_path):
    moved = tmp_path / "m.weights.h5"
    reshard.convert(unmoved.path, moved, source_layouts=unmoved.layouts, to="tpu7x-8")
    run = Run(unmoved.job.but(devices=8, cores=2)).load(moved)
    assert_same_losses(run.train(STEPS_AFTER), unmoved.later_losses)
    # The shapes are equal, so Keras also loads the file as it was.
    assert_other_losses(run.load(unmoved.path).train(STEPS_AFTER), unmoved.later_losses)


def test_the_layers_count_of_steps_comes_with_its_slots(unmoved, tmp_path):
    run = Run(unmoved.job.but(devices=2, cores=4))
    run.model.save_weights(fresh := tmp_path / "fresh.weights.h5")
    reshard.export_layouts(run.model.embedding, layouts := tmp_path / "layouts.pbtxt")

    def load(name, **flags):
        flags |= {"source_layouts": unmoved.layouts, "into": fresh, "layouts": layouts}
        result = tmp_path / f"{name}.weights.h5"
        report = reshard.convert(unmoved.path, result, verify=True, **flags)
        assert report.verification.ok
        run.load(result)
        steps = [int(each) for each in run.model.embedding.variables if not each.shape]
        return steps, {remark.code for remark in report.remarks}

    steps, codes = load("tables")
    assert steps == [STEPS_BEFORE] and "counter-moved" in codes
    assert run.model.optimizer.iterations == 0
    steps, codes = load("one", only="item")
    assert steps == [0] and "counter-stayed" in codes
    load("whole", with_dense=True)
    assert_same_losses(run.train(STEPS_AFTER), unmoved.later_losses)


@pytest.mark.parametrize(("only", "steps"), [(None, STEPS_BEFORE), ("item", 0)])
def test_the_layers_count_of_steps_comes_with_its_restored_slots(unmoved, only, steps):
    layer = Run(unmoved.job.but(devices=2, cores=4)).model.embedding
    report = reshard.restore_tables(layer, unmoved.path, source_layouts=unmoved.layouts, only=only)
    assert [int(each) for each in layer.variables if not each.shape] == [steps]
    assert ("counter-stayed" in {remark.code for remark in report.remarks}) == bool(only)


def test_after_a_restore(unmoved):
    run = Run(unmoved.job.but(devices=2, cores=4, stacking=[["zip", "user"]]))
    restore_model(run.model, unmoved.path, source_layouts=unmoved.layouts)
    assert_same_losses(run.train(STEPS_AFTER), unmoved.later_losses)


@pytest.mark.parametrize("name", ["m.weights.h5", "orbax"])
def test_after_a_fit_that_recorded_its_layouts(tmp_path, name):
    first = Run(job := Job(optimizer=OPTIMIZERS["adagrad"](0.1), batch=96))
    path, model = str(tmp_path / name), first.model
    if name == "orbax":
        saver = keras.callbacks.OrbaxCheckpoint(path)
    else:
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    with job.machine():
        steps = batches(TABLES, job.batch, 0, STEPS_BEFORE)
        data = ((model.embedding.preprocess(ids), labels) for ids, labels in steps)
        model.fit(data, callbacks=[saver, RecordLayouts(saver)], verbose=0)
    second = Run(job.but(devices=8, cores=2))
    restore_model(second.model, path)
    assert_same_losses(second.train(STEPS_AFTER), first.train(STEPS_AFTER))


def test_a_vocabulary_refresh_offline_and_while_restoring(unmoved, tmp_path):
    edits = {"source_layouts": unmoved.layouts, "vocab": REFRESH.files(tmp_path)}
    run = Run(refreshed(unmoved.job))
    restore_model(run.model, unmoved.path, **edits)
    assert_same_losses(run.train(STEPS_AFTER, REFRESH.translate), unmoved.later_losses)
    reshard.convert(unmoved.path, moved := tmp_path / "m.weights.h5", to="tpu7x-8", **edits)
    assert_same_losses(run.load(moved).train(STEPS_AFTER, REFRESH.translate), unmoved.later_losses)


def test_one_restore_line_survives_a_restart_on_a_slice_of_the_same_shapes(unmoved, tmp_path):
    """The old layouts would fit the job's own file too, and scramble it."""
    edits = {"source_layouts": unmoved.layouts, "edits_until": STEPS_BEFORE, "strict": True}
    run = Run(unmoved.job.but(devices=8, cores=2))
    restore_model(run.model, unmoved.path, **edits)
    losses = run.train(1)
    run.model.save_weights(later := tmp_path / f"m-{STEPS_BEFORE + 1}.weights.h5")
    with pytest.raises(reshard.RefusedError, match="layouts-may-be-old"):
        restore_model(run.model, later, **edits)
    RecordLayouts().set_model(run.model)
    run.model.save_weights(later)
    restore_model(run.model, later, **edits)
    assert_same_losses(losses + run.train(STEPS_AFTER - 1), unmoved.later_losses)
