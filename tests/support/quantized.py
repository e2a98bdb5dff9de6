"""TorchRec's quantized rows, written out one at a time. tests/peers/torch holds this to FBGEMM."""

import numpy as np

BITS = {"int8": 8, "int4": 4}


def reference(rows, dtype):
    """Returns the stored bytes of the rows, and the values that a lookup gives."""
    top, stored, values = np.float32(2 ** BITS[dtype] - 1), [], []
    for row in np.asarray(rows, np.float32):
        bias = np.float16(row.min())
        scale = np.float16((row.max() - np.float32(bias)) / top) or np.float16(1)
        codes = np.clip(np.rint((row - bias) * (np.float32(1) / np.float32(scale))), 0, top)
        values.append(codes * scale + bias)
        if dtype == "int4":
            codes = codes[::2] + 16 * codes[1::2]
        data = scale.tobytes() + bias.tobytes() + codes.astype(np.uint8).tobytes()
        stored.append(np.frombuffer(data + bytes(-len(data) % 16), np.uint8))
    return np.array(stored), np.array(values)
