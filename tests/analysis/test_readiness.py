"""What a conversion says of the job's id limits."""

import reshard
from tests.formats.keras.fixtures import ARCHIVE, topology_file


def test_labels_for_a_keras_files_stacks_call_for_no_retuning(tmp_path):
    described = reshard.inspect(ARCHIVE, source_layouts=topology_file(tmp_path))
    lines = [topology_file(tmp_path).read_text()] + [
        f'tables {{ table_name: "{table.name}" stacked_table_name: "label_{table.stack}" '
        f"unsharded_shape: {list(table.shape)} }}"
        for table in sorted(described.tables, key=lambda table: table.row_offset)
    ]
    (tmp_path / "labels.pbtxt").write_text("\n".join(lines))
    stack = described.stacks[0]
    same = {"devices": stack.devices, "cores_per_device": stack.cores_per_device, "dry_run": True}

    def retunes(**edits):
        flags = same | edits | {"source_layouts": tmp_path / "labels.pbtxt"}
        report = reshard.convert(ARCHIVE, tmp_path / "b.keras", **flags)
        return any("retuning" in warning for warning in report.warnings)

    assert not retunes()
    assert retunes(rename={stack.tables[0]: "renamed"})
