import numpy as np
import pytest

from timm_hybrids.output import plots
from timm_hybrids.output.marks import write_picture


@pytest.mark.filterwarnings("error")
def test_names_that_the_font_lacks_stay_apart_and_give_no_warning(tmp_path):
    canvas = plots.confusion_matrix(
        np.arange(4), np.arange(4), ["猫", "犬", "é\x1b", "$x$"], "test"
    )
    write_picture(canvas, tmp_path / "plot.png")
    names = [label.get_text() for label in canvas.axes[0].get_yticklabels()]
    assert names == [r"\u732b", r"\u72ac", r"é\x1b", r"\$x\$"]
