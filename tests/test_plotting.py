import pandas as pd

import fmc_utils as fmc


def test_plot_lines_and_plot_dots_draw_estimates_in_the_same_color():
    summary = pd.DataFrame({"method": "ours", "turn": [0, 90], "measure": "ViT", "mean": [70, 60]})
    summary = summary.assign(low=50, high=80, paper=[66, None])
    line = fmc.plot_lines(summary, "turn", "x", "y", "caption").axes[0].lines[0]
    assert line.get_xydata().tolist() == [[0, 70], [90, 60]]
    dots, crosses = fmc.plot_dots(summary, "turn", "caption").axes[0].lines[:2]
    assert list(dots.get_xdata()) == [70, 60]
    assert crosses.get_xdata()[0] == 66
    assert dots.get_color() == line.get_color()
