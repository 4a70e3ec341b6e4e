"""The results of a load, as JSON and as a table."""

import statistics
from dataclasses import dataclass, field

from .load import LINK, Figures, Load


@dataclass
class Report:
    load: Load
    size: int
    link_s: float
    runs: dict[str, list[Figures]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def medians(self) -> dict[str, Figures]:
        return {
            way: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
            for way, runs in self.runs.items()
        }

    def ratios(self) -> dict[str, Figures]:
        """Each figure over its baseline in the same run; the median of those."""
        ratios: dict[str, Figures] = {way: {} for way in self.runs}
        for way, runs in self.runs.items():
            for figure, baseline in self.load.baselines.items():
                if baseline == LINK:
                    bases = [self.link_s] * len(runs)
                else:
                    bases = [run[figure] for run in self.runs.get(baseline, [])]
                if bases and figure in runs[0]:
                    pairs = zip(runs, bases, strict=False)  # a way that failed has fewer runs
                    ratios[way][figure] = statistics.median(run[figure] / base for run, base in pairs)
            if candidates := [ratio for figure, ratio in ratios[way].items() if figure in self.load.worst_of]:
                ratios[way]["worst"] = max(candidates)
        return ratios

    def as_json(self) -> dict[str, object]:
        return {
            "load": self.load.name,
            "bytes": self.size,
            "link_s": self.link_s,
            "medians": self.medians(),
            "baselines": self.load.baselines,
            "ratios": self.ratios(),
            "runs": self.runs,
            "errors": self.errors,
        }

    def as_table(self) -> str:
        medians, ratios = self.medians(), self.ratios()

        def cell(way: str, figure: str) -> str:
            if figure not in medians[way]:
                return "-"
            value = medians[way][figure]
            text = f"{value:.3f}" if value < 1 else f"{value:.2f}"
            return f"{text} ({ratios[way][figure]:.2f}x)" if figure in ratios[way] else text

        rows = [["", *medians, "ratio to"]]
        for figure in dict.fromkeys(figure for figures in medians.values() for figure in figures):
            has_ratio = any(figure in figures for figures in ratios.values())
            baseline = self.load.baselines[figure] if has_ratio else ""
            rows.append([figure, *(cell(way, figure) for way in medians), baseline])
        if all("worst" in figures for figures in ratios.values()):
            rows.append(["worst", *(f"{ratios[way]['worst']:.2f}x" for way in medians), ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

        lines = [f"{self.load.name}: {self.load.summary}"]
        if self.size:
            lines.append(f"{self.size / 1e6:.0f} MB, which take {self.link_s:.2f} s on the link")
        lines += ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows if medians]
        lines += [f"  {way} failed: {error}" for way, error in self.errors.items()]
        return "\n".join(lines) + "\n"
