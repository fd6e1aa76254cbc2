"""What the encoder made of each column."""

from typing import Any, NamedTuple

from ffm_gpu.encoding.encoder import Encoder


class FieldSummary(NamedTuple):
    """One line of a `Summary`."""

    name: str  # of the column; with a part, such as "date.weekday", for a time
    role: str
    n_features: int
    n_bytes: int  # of the weights, the optimiser's state and the encoder's tables
    rare_share: float  # of the training values
    unseen_share: float | None  # of another table's values, with those that were rare in training


class Summary(list[FieldSummary]):
    """A line for each field and each ignored column. It prints as a table.

    `pandas.DataFrame(summary)` gives it as a frame.
    """

    def __repr__(self) -> str:
        has_unseen = any(line.unseen_share is not None for line in self)
        rows = [["column", "role", "features", "memory", "rare", "unseen"]]
        for line in self:
            shares = (f"{share or 0:.1%}" for share in (line.rare_share, line.unseen_share))
            sizes = [f"{line.n_features:,}", _format_bytes(line.n_bytes), *shares]
            rows.append([line.name, line.role, *(sizes if line.n_features else [""] * 4)])
        n_features, n_bytes = sum(x.n_features for x in self), sum(x.n_bytes for x in self)
        rows.append(["total", "", f"{n_features:,}", _format_bytes(n_bytes), "", ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{{:{side}{width}}}" for side, width in zip("<<>>>>", widths, strict=True)]
        template = "  ".join(formats if has_unseen else formats[:-1])
        return "\n".join(template.format(*row).rstrip() for row in rows)


def summarize(encoder: Encoder, bytes_per_feature: int, table: Any = None) -> Summary:
    unseen = [None] * len(encoder.fields)
    if table is not None:
        unseen = encoder.measure_rare_shares(table).tolist()
    roles: list[str] = [column.role for column in encoder.columns.values() for _ in column.fields]
    roles += ["crosses"] * bool(encoder.crosses)
    summary = Summary()
    for (name, field), role, share in zip(encoder.fields, roles, unseen, strict=True):
        n_bytes = (
            field.n_features * bytes_per_feature + field.known.keys.nbytes + field.edges.nbytes
        )
        summary.append(FieldSummary(name, role, field.n_features, n_bytes, field.rare_share, share))
    ignored = (name for name in encoder.names if name not in encoder.columns)
    summary.extend(FieldSummary(name, "ignore", 0, 0, 0.0, None) for name in ignored)
    return summary


def _format_bytes(n_bytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if n_bytes >= size:
            return f"{n_bytes / size:.1f} {unit}"
    return f"{n_bytes / 1e3:.1f} kB"
