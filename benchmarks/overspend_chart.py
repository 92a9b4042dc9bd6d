"""The overspend comparison as an SVG: a panel of bars for each size of team."""

# Mid tones on no background, which read on a light page and a dark one alike.
STYLE = """\
text{font:12px system-ui,-apple-system,"Segoe UI",Helvetica,Arial,sans-serif;fill:#767e89}
.title{font-size:15px;font-weight:600}.strong{font-weight:600}.end{text-anchor:end}
.ours{fill:#1f9d6b;font-weight:600}.over{fill:#e0524a}rect.under{fill:#8b949e;opacity:.6}
line{stroke:#767e89;stroke-dasharray:3 3}"""
WIDTH, LEFT, TOP = 820, 200, 78
PANEL, LONGEST_BAR, ROW, GAP = 208, 148, 18, 7
MODES = {
    "envelope": "envelope",
    "shared": "shared limit",
    "divided": "divided limit",
    "queued": "shared, 4 at once",
    "sized": "sized by hand*",
}


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}"' + (f' class="{style}"' if style else "") + f">{words}</text>"


def merge(rows, mode):
    """For a mode that comes to much the same on every peer: one row, with the highest of their bills."""
    alike = [row for row in rows if row[0]["mode"] == mode]
    highest = [max(column, key=lambda result: result["bill"]) for column in zip(*alike, strict=True)]
    return [row for row in rows if row not in alike] + [[result | {"framework": "Any peer"} for result in highest]]


def bar(result, x, y, per_usd, cap):
    style = "over" if result["over_cap"] else "ours" if result["mode"] == "envelope" else "under"
    note = "" if result["findings"] else ", no findings" if result["answered"] else ", no answer"
    shape = f'<rect x="{x}" y="{y - 10}" width="{result["bill"] * per_usd:.1f}" height="12" rx="2" class="{style}"/>'
    return shape + text(x + max(result["bill"], cap) * per_usd + 5, y, f"${result['bill']:.2f}{note}", style)


def draw(rows, cap):
    rows = merge(merge(rows, "queued"), "sized")
    per_usd = LONGEST_BAR / max(cap, *(result["bill"] for row in rows for result in row))
    title = f"The provider's bill for a workflow capped at ${cap:.2f}"
    parts = [
        text(8, 20, title, "title"),
        text(8, 38, "Simulated, with workers that never stop. The dashed line is the cap."),
    ]
    y, previous = TOP - GAP, None
    for row in rows:
        name, mode = row[0]["framework"], row[0]["mode"]
        y += ROW + GAP * (name != previous)
        if name != previous:
            parts.append(text(8, y, name, "ours" if mode == "envelope" else "strong"))
        parts.append(text(LEFT - 8, y, MODES[mode], "end"))
        parts += [bar(result, LEFT + PANEL * column, y, per_usd, cap) for column, result in enumerate(row)]
        previous = name
    for column, result in enumerate(rows[0]):
        x = LEFT + PANEL * column
        parts.append(text(x, TOP - 6, f"{result['workers']} workers", "strong"))
        parts.append(f'<line x1="{x + cap * per_usd:.1f}" x2="{x + cap * per_usd:.1f}" y1="{TOP + 2}" y2="{y + 8}"/>')
    funded = ", ".join(f"{result['funded']} of {result['workers']}" for result in rows[0])
    parts.append(
        text(
            8,
            y + 30,
            f"Earmark funded {funded} tasks, 4 at once. The peers' shared and divided limits start every worker.",
        )
    )
    parts.append(
        text(8, y + 47, "* Fewer workers and a limit on calls, worked out from a cost per call known beforehand.")
    )
    size = f'width="{WIDTH}" height="{y + 58}" viewBox="0 0 {WIDTH} {y + 58}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img"><title>{title}</title>'
    return "\n".join([opening, f"<style>{STYLE}</style>", *parts, "</svg>\n"])
