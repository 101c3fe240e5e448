"""The sweep as an SVG: a panel for each case, of goodput against load, with admission and without."""

from collections.abc import Iterator, Mapping
from html import escape

from sweep.results import Point, Points
from sweep.runs import NO_ADMISSION

_COLUMNS = 3
_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 112, 228, 136  # of the first plot
_STRIDE_X, _STRIDE_Y = 256, 200
# It has a paper of its own, since a page's theme need not be the system's.
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --quiet: #59636e; --grid: #e4e8ec; --own: #0b7a5c; --none: #c4501a }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --quiet: #9ba5b0; --grid: #272e37; --own: #3fcf9f; --none: #f5935a }
}
text { font: 12px system-ui, sans-serif; fill: var(--quiet) }
.title { font-size: 15px; font-weight: 600; fill: var(--ink) }
.case { font-size: 13px; font-weight: 600; fill: var(--ink) }
.paper { fill: var(--paper) }
.own { color: var(--own) } .none { color: var(--none) } .bound, .key { color: var(--quiet) }
path { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round }
.grid { color: var(--grid) } .grid, .bound { stroke-width: 1 }
.bound { stroke-dasharray: 2 3 } path.none { stroke-dasharray: 6 3 }
circle { stroke: currentColor; stroke-width: 1.5; fill: var(--paper) } .kept { fill: currentColor }
"""


def chart(points: Points, titles: Mapping[str, str], replicas: int, label: str) -> str:
    """`titles` has the cases to draw, and `label` is that of admission's runs."""
    rows = -(-len(titles) // _COLUMNS)
    width, height = _LEFT + _COLUMNS * _STRIDE_X - 6, _TOP + rows * _STRIDE_Y - 4
    fleet = "one replica" if replicas == 1 else f"{replicas} replicas"
    title = "Work served within budget, as a share of capacity"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        '<rect class="paper" width="100%" height="100%" rx="6"/>',
        _text(16, 26, title, "title"),
        _text(16, 45, f"Simulated, on {fleet} of Llama-2-70B on four H100s. Medians over seeds, or slices of a trace."),
        *_legend(66),
        _text(
            _LEFT + (_COLUMNS * _STRIDE_X - 28) / 2,
            height - 16,
            "Load: the work offered, over capacity",
            anchor="middle",
        ),
    ]
    for place, (case, heading) in enumerate(titles.items()):
        row, column = divmod(place, _COLUMNS)
        own, none = (
            {key[2]: point for key, point in sorted(points.items()) if (*key[:2], key[3]) == (case, replicas, policy)}
            for policy in (label, NO_ADMISSION)
        )
        parts.append(f'<g transform="translate({_LEFT + column * _STRIDE_X} {_TOP + row * _STRIDE_Y})">')
        parts += [_text(0, -12, heading, "case"), *_panel(own, none, has_scale=not column), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _legend(y: int) -> Iterator[str]:
    for x, tone, words in (
        (16, "own", "kvgate"),
        (112, "none", "same engine, no admission"),
        (332, "bound", "upper bound"),
    ):
        yield f'<path class="{tone}" d="M{x} {y}h24"/>{_text(x + 30, y + 4, words)}'
    for x, tone, words in (490, "key kept", "contract kept"), (604, "key", "contract missed"):
        yield f'<circle class="{tone}" cx="{x}" cy="{y}" r="3.5"/>{_text(x + 10, y + 4, words)}'


def _panel(own: dict[float, Point], none: dict[float, Point], has_scale: bool) -> Iterator[str]:
    most = max([*own, *none])

    def at(load: float, share: float) -> tuple[float, float]:
        return round(_WIDTH * load / most, 1), round(_HEIGHT * (1 - share), 1)

    def line(tone: str, series: dict[float, Point], figure: str) -> str:
        corners = ("{} {}".format(*at(load, point.median(figure))) for load, point in series.items())
        return f'<path class="{tone}" d="M{"L".join(corners)}"/>'

    for share in 0, 0.5, 1:
        yield f'<path class="grid" d="M0 {at(0, share)[1]}h{_WIDTH}"/>'
        if has_scale:
            yield _text(-6, at(0, share)[1] + 4, f"{share:.0%}", anchor="end")
    for load in range(int(most) + 1):
        yield f'<path class="grid" d="M{at(load, 0)[0]} 0v{_HEIGHT}"/>'
        yield _text(at(load, 0)[0], _HEIGHT + 17, str(load), anchor="middle")
    yield line("bound", own, "bound")
    # The baseline's marks are the larger, so that they show around admission's where the two agree.
    for tone, series, radius in ("none", none, 4.2), ("own", own, 2.6):
        yield line(tone, series, "goodput")
        for load, point in series.items():
            x, y = at(load, point.median("goodput"))
            yield f'<circle class="{tone}{" kept" * point.kept}" cx="{x}" cy="{y}" r="{radius}"/>'


def _text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'
