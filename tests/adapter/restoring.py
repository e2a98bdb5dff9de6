"""Restores into real embeddings, with the status left for the test to judge."""

import tensorflow as tf

from tests.support.tf_job import Job, build, embedding_api

SERVING = Job(devices=None)


def restore(embedding, prefix, built=False, options=None):
    if built:
        build(embedding)
    status = tf.train.Checkpoint(embedding=embedding).read(str(prefix), options)
    build(embedding)
    return status.expect_partial()


def with_initializer(job, initializer):
    class Initialized(Job):
        def features(self):
            features = super().features()
            for feature in features:
                feature.table.initializer = initializer
            return features

    return Initialized(**vars(job))


def hooked(adapter):
    """An embedding class whose adapter is `adapter(path)`."""

    class Hooked(embedding_api.TPUEmbeddingV2):
        def _checkpoint_adapter(self, path):
            return adapter(path)

    return Hooked


def flip_bit(prefix, offset):
    (file,) = prefix.parent.glob(f"{prefix.name}.data-*")
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)
