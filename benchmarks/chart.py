"""Each workload's speed-up over its fastest peer, as an SVG bar chart on a logarithmic axis."""

import math
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from benchmarks.libraries import COMPILED, LAZY
from benchmarks.report import Report, ratio
from benchmarks.summary import FASTEST, groups, overall, speed_up

WIDTH, LEFT, RIGHT, TOP, ROW = 680, 160, 600, 66, 18
# Mid-tones on no background read on white and on near-black alike. A media query would follow
# the system's theme, which need not be the page's.
INK, FASTER, SLOWER = "#737d89", "#3987e5", "#d9622b"


def draw(results: Report) -> str:
    ratios = {
        x["name"]: [speed_up(x["measured"], ours, FASTEST) for ours in (COMPILED, LAZY)]
        for x in results["workloads"]
    }
    octaves = [math.log2(x) for pair in ratios.values() for x in pair if x]
    low, high = math.floor(min([-1, *octaves])), math.ceil(max([1, *octaves]))
    grouped = groups(results)
    bottom = TOP + ROW * (len(ratios) + 1.5 * len(grouped))
    height = round(bottom + 26)
    svg = Element(
        "svg",
        {"font-family": "system-ui, sans-serif", "font-size": "12", "fill": INK},
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {WIDTH} {height}",
        width=str(WIDTH),
        height=str(height),
        role="img",
    )

    def add(tag: str, text: str | None = None, **attributes: float | str) -> None:
        spelled = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
            for name, value in attributes.items()
        }
        SubElement(svg, tag, spelled).text = text

    def across(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(value) - low) / (high - low)

    def ring(x: float, y: float) -> None:
        add("circle", cx=x, cy=y, r=3.5, fill="#fff", stroke="#24292f", stroke_width=1.2)

    title = "Times as fast as the fastest peer of each workload"
    add("title", title)
    add("text", title, x=8, y=20, font_size=15, font_weight=600)
    for x, colour, label in (
        (8, FASTER, f"{COMPILED}, faster"),
        (158, SLOWER, f"{COMPILED}, slower"),
    ):
        add("rect", x=x, y=35, width=16, height=10, fill=colour)
        add("text", label, x=x + 22, y=44)
    ring(316, 40)
    add("text", LAZY, x=326, y=44)
    for octave in range(low, high + 1):
        x = across(2**octave)
        add("line", x1=x, x2=x, y1=TOP + 8, y2=bottom, stroke=INK, opacity=0.25 if octave else 1)
        add("text", f"{2**octave:g}x", x=x, y=bottom + 16, text_anchor="middle")

    y = TOP
    for group, workloads in grouped.items():
        found = overall(workloads, COMPILED, FASTEST, "median")
        add("text", group, x=LEFT - 10, y=y + 4, text_anchor="end", font_weight=700)
        mean = f"geometric mean {ratio(found and found['mean'])}"
        add("text", mean, x=WIDTH - 20, y=y + 4, text_anchor="end", font_weight=700)
        for workload in workloads:
            y += ROW
            compiled, lazy = ratios[workload["name"]]
            add("text", workload["name"], x=LEFT - 10, y=y + 4, text_anchor="end")
            add("text", ratio(compiled), x=WIDTH - 20, y=y + 4, text_anchor="end")
            if compiled:
                start, end = sorted([across(1), across(compiled)])
                colour = FASTER if compiled >= 1 else SLOWER
                add("rect", x=start, y=y - 6, width=end - start, height=12, fill=colour)
            if lazy:
                ring(across(lazy), y)
        y += 1.5 * ROW
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"
