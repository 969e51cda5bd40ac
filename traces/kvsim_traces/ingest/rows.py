"""Records to typed rows. msgspec decodes a clean line directly; others have their names and values coerced first."""

import re
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from math import isnan
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, inspect
from msgspec.structs import replace

from kvsim_traces.ingest.cells import MISSING, NO_NAME, as_fields, decode_cell, fold, look_up
from kvsim_traces.ingest.json_records import decode, may_nest_too_deep
from kvsim_traces.ingest.numbers import Numbers
from kvsim_traces.ingest.problems import BadRowError, shown
from kvsim_traces.limits import MAX_SECONDS, MAX_TOKENS

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
SomeTokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Label = Annotated[str, Meta(min_length=1)]
Time = float | Label
"""A number in the format's unit, or a date. The trace's clock reads it."""
TokenIds = tuple[Annotated[int, Meta(ge=0)], ...]
HashIds = tuple[int | str, ...]

UNUSED = "-"
"""`--columns FIELD=-` leaves the field unfilled."""
_LABEL = inspect.StrType(min_length=1)
_LEFT_AS_GIVEN = {inspect.UnionType, inspect.AnyType, inspect.LiteralType}
_TIME_OF_DAY = re.compile(r"\s*\d{1,2}:\d\d(:\d\d([.,]\d+)?)?[ A-Za-z]*([+-][\d:]+)?\s*")
_DATE_COLUMN = re.compile(r"(?:date|day|datum)(?:utc|local)?$|^d[st]$")
_DATE_CELL = re.compile(r"(\d{8}|.*\w[ ./-]\w+,?[ ./-]\d+?)(?:[ T]00?:00(?::00)?)?")


class Row(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    """A format's fields. An unknown field fails the direct decoding, so that it is checked for another spelling."""


RowT = TypeVar("RowT", bound=Row)


class RowParser(Generic[RowT]):
    def __init__(
        self,
        row_type: type[RowT],
        numbers: Numbers,
        *,
        aliases: Mapping[str, str],
        columns: Mapping[str, str] | None = None,
        on_unknown: Callable[[str], None] = lambda name: None,
    ) -> None:
        """`aliases` maps other names to fields; `columns` maps fields to the user's columns, and overrules them."""
        self._type, self._columns, self._numbers, self._on_unknown = row_type, columns or {}, numbers, on_unknown
        self._aliases = {fold(alias): name for alias, name in aliases.items()}
        self._fields: dict[type, dict[str, inspect.Field]] = {}
        info = inspect.type_info(row_type)
        assert isinstance(info, inspect.StructType)
        self._info = info
        fields = self._fields_by_name(info).values()
        self._labels = {f.encode_name: f.required for f in fields if f.type == _LABEL}
        self._times = {f.encode_name for f in fields if _LABEL in getattr(f.type, "types", ())}
        self._decoder = None if columns else msgspec.json.Decoder(row_type)

    def parse(self, record: str | dict[str, Any]) -> RowT:
        if self._decoder is not None and isinstance(record, str):
            try:
                row = self._decoder.decode(record)
            except (msgspec.DecodeError, RecursionError):
                pass
            else:
                if may_nest_too_deep(record):
                    decode(record)  # Raises if it does.
                return row
        cells = as_fields(record)
        coerced = self._coerce_struct(self._mapped(cells), self._info)
        if self._labels and not isinstance(record, str):
            self._tidy_labels(coerced)
        self._add_dates(coerced, cells)
        try:
            return msgspec.convert(coerced, self._type, strict=False)
        except msgspec.ValidationError as error:
            raise BadRowError(_explain(str(error), coerced)) from None

    def field_name(self, column: str) -> str | None:
        field = self._fields_by_name(self._info).get(fold(column))
        return field.name if field else None

    def _tidy_labels(self, row: dict[str, Any]) -> None:
        """Unlike JSON, a table has no sure way to say null, and blanks around its cells cannot be seen."""
        for name, is_required in self._labels.items():
            if isinstance(label := row.get(name), str):
                row[name] = label.strip()
                if row[name] in NO_NAME and not is_required:
                    del row[name]

    def _add_dates(self, row: dict[str, Any], cells: dict[str, Any]) -> None:
        """Complete a time of day with the date in another column."""
        for name in self._times:
            if isinstance(time := row.get(name), str) and ":" in time[:4] and _TIME_OF_DAY.fullmatch(time):
                for column, cell in cells.items():
                    if _DATE_COLUMN.search(fold(column)) and (day := _DATE_CELL.fullmatch(str(cell)[:40].strip())):
                        row[name] = f"{day[1]} {time.strip()}"
                        break

    def _mapped(self, cells: dict[str, Any]) -> dict[str, Any]:
        if not self._columns:
            return cells
        taken = {fold(column) for column in self._columns.values()}
        rest = {k: v for k, v in cells.items() if fold(k) not in taken and self.field_name(k) not in self._columns}
        return rest | {name: look_up(cells, column) for name, column in self._columns.items() if column != UNUSED}

    def _fields_by_name(self, info: inspect.StructType) -> dict[str, inspect.Field]:
        if info.cls not in self._fields:
            fields = [replace(field, type=_without_none(field.type)) for field in info.fields]
            own = {fold(name): field for field in fields for name in (field.name, field.encode_name)}
            aliases = self._aliases if info.cls is self._type else {}
            self._fields[info.cls] = {alias: own[fold(name)] for alias, name in aliases.items()} | own
        return self._fields[info.cls]

    def _coerce_struct(self, cells: dict[str, Any], info: inspect.StructType) -> dict[str, Any]:
        fields = self._fields_by_name(info)
        coerced: dict[str, Any] = {}
        for name, cell in cells.items():
            field = fields.get(fold(name))
            if field is None:
                self._on_unknown(name)
                continue
            value = self._coerce(cell, field.type)
            if value is None:
                continue
            if field.encode_name in coerced and coerced[field.encode_name] != value:
                raise BadRowError(f"two columns give {field.name}, and differ. Pick one: --columns {field.name}=NAME")
            coerced[field.encode_name] = value
        return coerced

    def _coerce(self, value: Any, info: inspect.Type) -> Any:
        """`value` converted to the type `info` where nothing is lost, or else as it is. None if it is missing."""
        if isinstance(value, (date, Decimal)):  # From Parquet.
            value = str(value)
        if value is None or value == "":
            return None
        kind = type(info)
        if kind is inspect.StrType:
            return _text(value)
        if kind in _LEFT_AS_GIVEN:
            return value
        if isinstance(value, str):
            text = value.strip()
            if text in MISSING:
                return None
            if kind is inspect.IntType or kind is inspect.FloatType:
                number = self._numbers.parse(text, whole=kind is inspect.IntType)
                return text if number is None else number
            value = decode_cell(text) if text.startswith(("[", "{")) else text
        return self._coerce_items(value, info)

    def _coerce_items(self, value: Any, info: inspect.Type) -> Any:
        if isinstance(info, inspect.StructType) and isinstance(value, dict):
            return self._coerce_struct(value, info)
        if isinstance(info, inspect.TupleType) and isinstance(value, list) and len(value) == len(info.item_types):
            return list(map(self._coerce, value, info.item_types))
        if isinstance(info, inspect.CollectionType) and isinstance(value, list):
            if set(map(type, value)) == {int} and not isinstance(info.item_type, inspect.StrType):
                return value
            return [self._coerce(item, info.item_type) for item in value]
        return value


def _text(value: object) -> object:
    if isinstance(value, float) and (value.is_integer() or isnan(value)):  # pandas turns ids with gaps into floats.
        return None if isnan(value) else str(int(value))
    return str(value) if isinstance(value, int | float) else value


def _without_none(info: inspect.Type) -> inspect.Type:
    if isinstance(info, inspect.UnionType) and info.includes_none and len(info.types) == 2:
        return next(choice for choice in info.types if not isinstance(choice, inspect.NoneType))
    return info


def _explain(problem: str, row: Any) -> str:
    """msgspec's complaint, with the value in question and a fix."""
    problem, _, path = problem.replace("`", "").partition(" - at $")
    if problem.startswith("Object missing required field "):
        name = f"{path}.{problem.split()[-1]}".lstrip(".")
        return f"{name} is missing or empty. Add it, or name its column with --columns."
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
        row = row[key or int(index)]
    expected = problem.partition(", got")[0].replace(" | null", "")
    return f"{path.lstrip('.')} is {shown(row)}. {expected}. Correct the value."
