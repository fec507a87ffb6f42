"""Draws throughputs as an SVG bar chart, with one panel for each workload."""

PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, ROW = 400, 125, 205, 20


def bar_chart(speeds):
    """`speeds` maps each workload to the operations a second of each runtime. Each panel has a scale of its own."""
    panel_height = ROW * (2 + max(map(len, speeds.values())))
    shapes = []
    for panel, (workload, runtimes) in enumerate(speeds.items()):
        fastest = max(runtimes.values())
        left, top = 15 + PANEL_WIDTH * (panel % 2), 50 + panel_height * (panel // 2)
        shapes.append(f'<text x="{left}" y="{top}" font-weight="bold">{workload}</text>')
        for row, (runtime, speed) in enumerate(runtimes.items(), 1):
            x, y, length = left + LABEL_WIDTH, top + ROW * row, round(LONGEST_BAR * speed / fastest, 1)
            colour = "#2563eb" if runtime.startswith("repertory") else "#94a3b8"
            shapes += [
                f'<text x="{left}" y="{y}">{runtime}</text>',
                f'<rect x="{x}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>',
                f'<text x="{x + length + 5:g}" y="{y}">{speed:,.0f}</text>',
            ]
    width, height = 2 * PANEL_WIDTH, 30 + panel_height * ((len(speeds) + 1) // 2)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            'font-family="sans-serif" font-size="13" fill="#1e293b">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="15" y="22" font-size="15">Runs, asks or workflows a second (more is better)</text>',
            *shapes,
            "</svg>\n",
        ]
    )
