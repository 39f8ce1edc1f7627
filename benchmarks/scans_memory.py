"""The peak memory of an epoch of slices, as the number of scans grows."""

from benchmarks.harness import bar
from benchmarks.scan_loaders import Work, packhorse
from benchmarks.scan_races import brain, peak


def run(options):
    print("\nThe most memory that an epoch of slices adds")
    scan, found = str(brain(options)), []
    for count in (24, 960):
        found.append(peak(packhorse, Work((scan,) * count, 2, 8, 8), "auto"))
        bar(f"{count:,} scans", found[-1] / 1e6, form="{:,.0f} MB")
    bar("960 scans against 24", found[-1] / found[0], most=1.25)
