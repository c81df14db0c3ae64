"""A published study, as results of the kind `published`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import pydantic
from pydantic import PositiveFloat

from ...common.documents import Strict, find_document, read_yaml, validate
from ..platforms import Platform, read_platform
from ..results import Conditions, Point, Result, Training
from ..workloads import read_workload


class _RowEntry(Strict):
    side: str
    platform: str
    workload: str
    price_per_hour: PositiveFloat | None = None
    engine: str = "unknown"
    mesh: str | None = None
    conditions: Conditions = Conditions()
    points: tuple[Point, ...] = ()
    training: Training | None = None
    calibrate: bool = False
    note: str | None = None


class _StudyFile(Strict):
    title: str
    source: str
    model: str
    price_date: str | None = None
    differences: tuple[str, ...] = ()
    rows: Annotated[tuple[_RowEntry, ...], pydantic.Field(min_length=1)]


@dataclasses.dataclass(frozen=True)
class StudyRow:
    side: str
    platform: Platform  # At the study's price.
    result: Result
    calibrate: bool


@dataclasses.dataclass(frozen=True)
class Study:
    title: str
    source: str
    model: str
    differences: tuple[str, ...]  # Between its sides, beyond what their rows' conditions say.
    rows: tuple[StudyRow, ...]


def read_study(name: str, beside: Path | None = None) -> Study:
    path = find_document("studies", name, beside)
    file, rows = validate(_StudyFile, read_yaml(path), path), []
    for number, row in enumerate(file.rows, 1):
        prices = {"price_per_hour": row.price_per_hour, "price_date": file.price_date}
        platform = read_platform(row.platform, prices, path.parent)
        fields = {name: getattr(row, name) for name in ("side", "engine", "mesh", "conditions", "points", "training")}
        fields |= {"kind": "published", "source": file.source, "model": file.model, "platform": platform.name}
        fields |= {"devices": platform.devices, "notes": [row.note] if row.note else []}
        result = validate(
            Result, fields | {"workload": read_workload(row.workload, path.parent)}, f"row {number} of {path}"
        )
        rows.append(StudyRow(row.side, platform, result, row.calibrate))
    return Study(file.title, file.source, file.model, file.differences, tuple(rows))
