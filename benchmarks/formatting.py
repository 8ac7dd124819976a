"""Format measurements as Markdown table cells and rows."""


def format_seconds(seconds):
    """Return `seconds` in milliseconds, with at least three significant digits."""
    if seconds is None:
        return ""
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def format_megabytes(byte_count):
    return "" if byte_count is None else f"{byte_count / 1e6:.0f} MB"


def format_shape(row_count, column_count):
    return f"{row_count:,} × {column_count:,}"


def format_target(ratio):
    return f"{ratio}×" if ratio else ""


def format_fastest_peer(peer_records):
    """Return the fastest peer's ratio, label and time; if none was timed, each peer's status."""
    timed = [record for record in peer_records if "seconds" in record]
    if not timed:
        return ", ".join(f"{record['peer']} {record['status']}" for record in peer_records)
    fastest = min(timed, key=lambda record: record["seconds"])
    ratio = float(f"{fastest['ratio']:.2g}")
    return f"**{ratio:,g}×** {fastest['peer']}, {format_seconds(fastest['seconds'])}"


def format_size_cells(size_record):
    """Return jaxbin's time and the fastest peer at one row count; blank if it was not measured."""
    if size_record is None:
        return ["", ""]
    return [format_seconds(size_record["seconds"]), format_fastest_peer(size_record["peers"])]


def join_cells(cells):
    return f"| {' | '.join(cells)} |"


def format_header(column_names):
    return f"{join_cells(column_names)}\n{join_cells(['---'] * len(column_names))}"
