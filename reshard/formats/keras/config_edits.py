"""Keeps the config and the vocabularies of a whole model true to its new weights."""

from __future__ import annotations

import shlex
import zlib
from collections.abc import Mapping, Sequence

from reshard.containers.parsing import parsing
from reshard.conventions.keras.config import LookupLayer, ModelConfig, as_asset
from reshard.conventions.keras_rs.config import edited_config
from reshard.engine.reader import Reader
from reshard.errors import RefusedError
from reshard.formats.keras.reader import KerasCheckpoint, lookups_of
from reshard.layout.optimizers import PARAMETERS
from reshard.model.followers import Role
from reshard.model.output import VocabularyChange, WriteRequest
from reshard.model.target import Stack, tables_in
from reshard.model.tensor import Extent
from reshard.remarks import keras as kinds
from reshard.remarks.core import Listed


class ConfigEditor:
    """Works out the new `config` of a model, and the new `assets` of its lookup layers."""

    def __init__(
        self, base: KerasCheckpoint, request: WriteRequest, by_layer: Mapping[str, Sequence[Stack]]
    ) -> None:
        """`by_layer` has the new stacks of each `DistributedEmbedding`, by its path."""
        assert base.stored.config is not None
        self.config = base.stored.config
        self.assets: dict[str, bytes] = {}
        self._base, self._request, self._remarks = base, request, request.remarks
        self._tables = tables_in(request.stacks)
        if not request.into:
            layers = {base.stored.tree.layer_name(p) or "": new for p, new in by_layer.items()}
            self.config = edited_config(self.config, layers, self._remarks)
        with parsing(base.path, "a whole Keras model"):
            self._model = ModelConfig(self.config)
            self._resize_layers()
            self._replace_vocabularies()
        if self._model.is_changed:
            self._remarks.add(kinds.CONFIG_UPDATED())
            self.config = self._model.serialize()

    def _resize_layers(self) -> None:
        """Gives new sizes to the layers of plain tables, and to those that follow a table."""
        base, unlisted, wider = self._base, [], []
        resized: dict[str, bool] = {}
        for table in self._tables:
            old = table.replaces
            if not old or old.shape == table.shape:
                continue
            if old.layout.topology and base.keras_layers[old.embedding]:
                continue
            layer = base.variables.layer_name(old.tensors[PARAMETERS].key)
            resized[layer] = True
            if not self._model.resize(layer, old.shape, table.shape):
                unlisted.append(table.name)
            elif table.is_widened:
                wider.append(table.name)
        for key, new in self._request.put.items():
            if new.follows and new.follows[1].role in (Role.WEIGHTS, Role.COPY):
                layer, shape = base.variables.layer_name(key) or key, new.follows[1].tensor.shape
                if shape != new.shape and not resized.get(layer) and base.variables.is_weight(key):
                    resized[layer] = self._model.resize(layer, shape, new.shape)
        unlisted += [layer for layer, found in resized.items() if not found]
        if unlisted:
            self._remarks.add(kinds.CONFIG_LACKS_SIZES(names=Listed(unlisted)))
        if wider:
            self._remarks.add(kinds.LATER_LAYERS_KEEP_WIDTH(tables=wider))

    def _replace_vocabularies(self) -> None:
        """Gives NEW to each lookup layer that has OLD, and warns of others that may be stale."""
        mapped = [table for table in self._tables if table.row_map and table.replaces]
        layers = {
            self._base.variables.layer_name(table.replaces.tensors[PARAMETERS].key): table.name
            for table in mapped
            if table.replaces
        }
        may_change, served = mapped or self._request.assets, set[str]()
        stale: dict[str, set[str]] = {}
        for lookup, assets in lookups_of(self._base.stored, self._model) if may_change else ():
            # Without the names of the tables' layers, the config cannot rule any lookup out.
            fed = set() if "" in layers else self._model.embeddings_fed_by(lookup.name)
            tables = {layers[layer] for layer in fed & layers.keys()}
            if self._take_given_asset(lookup, assets):
                continue
            if mapped and lookup.gives_ids and (tables or not fed):
                if found := self._replace_vocabulary(lookup, assets, tables):
                    served |= found
                else:
                    stale[lookup.name] = tables
        names = [table.name for table in mapped]
        # Once each table has found its lookup, one that is not known to feed them is another's.
        lookups = [name for name, fed in stale.items() if fed or not served.issuperset(names)]
        if lookups:
            self._remarks.add(kinds.LOOKUPS_STAY(tables=names, layers=Listed(lookups)))
        for change in self._request.vocabularies:
            if fields := self._model.own_fields_with(change.old):
                self._remarks.add(kinds.FIELDS_STAY(table=change.table, fields=Listed(fields)))

    def _take_given_asset(self, lookup: LookupLayer, assets: Sequence[str]) -> bool:
        """Gives a lookup layer the file that `--asset` names for it. Returns whether one does."""
        names = [name for name in (lookup.listed_asset, *assets) if name in self._request.assets]
        if not (names and names[0]):
            return False
        file = self._request.assets[names[0]]
        if not lookup.can_hold(tokens := lookup.tokens(_read(file))):
            raise RefusedError(
                f"--asset: layer {lookup.name!r} cannot load {file.file_name}, which has one of "
                "its reserved tokens out of place, or a token of another type."
            )
        self._set_tokens(lookup, assets, tokens)
        return True

    def _set_tokens(
        self, lookup: LookupLayer, assets: Sequence[str], tokens: Sequence[str]
    ) -> None:
        encodings = self._model.encodings_fed_by(lookup.name)
        if encodings and self._tokens(lookup, assets) != tokens:
            self._remarks.add(kinds.ALSO_ENCODED(layer=lookup.name, layers=Listed(encodings)))
        lookup.replace(tokens)
        self.assets |= dict.fromkeys(assets, as_asset(tokens))

    def _tokens(self, lookup: LookupLayer, assets: Sequence[str]) -> list[str]:
        texts = {_read(self._base.assets[asset]) for asset in assets}
        # Copies that differ, or a file outside the model, leave the vocabulary unknown.
        return lookup.tokens(texts.pop() if len(texts) == 1 else None)

    def _replace_vocabulary(
        self, lookup: LookupLayer, assets: Sequence[str], tables: set[str]
    ) -> set[str]:
        """Gives a lookup layer NEW if it has OLD. Returns the tables whose NEW it now has.

        `tables` are those that the layer is known to feed, if any.
        """
        tokens = self._tokens(lookup, assets)
        changes = [c for c in self._request.vocabularies if c.table in tables or not tables]
        results = {
            change: tuple(new)
            for change in changes
            if (new := lookup.successor(tokens, list(change.old()), change.new()))
        }
        if len(set(results.values())) == 1:
            first, new_tokens = next(iter(results.items()))
            self._set_tokens(lookup, assets, list(new_tokens))
            self._remarks.add(kinds.LOOKUP_REPLACED(layer=lookup.name, table=first.table))
        else:
            # The model of --into may have been built with NEW.
            results = {
                change: tuple(tokens)
                for change in changes
                if self._request.into and lookup.successor(tokens, list(change.new()), change.new())
            }
        for change, result in results.items():
            self._check_reserved(lookup, change, len(result), is_fed=bool(tables))
        return {change.table for change in results}

    def _check_reserved(
        self, lookup: LookupLayer, change: VocabularyChange, ids: int, is_fed: bool
    ) -> None:
        """Holds `--reserved` against a layer that has NEW, and that gives so many ids."""
        reserved = ids - sum(1 for _ in change.new())
        if reserved != change.reserved:
            flag = shlex.quote(f"{change.table}={reserved}")
            remark = kinds.RESERVED_DIFFERS(
                layer=lookup.name, table=change.table, rows=reserved, flag=flag
            )
            if is_fed:
                raise RefusedError(remark.message, code="vocabulary-size")
            self._remarks.add(remark)


def _read(asset: Extent) -> bytes:
    """Reads an asset, and checks its checksum if it has one."""
    data = bytearray(asset.size)
    with Reader() as reader:
        reader.read([(asset, 0, memoryview(data))])
    if asset.checksum and asset.checksum.value != zlib.crc32(data):
        raise ValueError(f"the checksum of its {asset.owner} is wrong")
    return bytes(data)
