"""What the commands print. Lines that libffm also prints have its form."""

from typing import TextIO

from ffm_gpu.model import FFM
from ffm_gpu.training import Epoch

_MEASURES = {
    "log_loss": "logloss = {:.5f}",
    "rmse": "rmse = {:.6g}",
    "auc": "auc = {:.5f}",
    "ratio": "predicted/actual = {:.5f}",
}


class LossTable:
    """Prints each epoch as a line of libffm's table, whose times are cumulative."""

    def __init__(self, is_logistic: bool) -> None:
        self._loss = "logloss" if is_logistic else "loss"
        self._seconds, self._has_header = 0.0, False

    def __call__(self, epoch: Epoch) -> None:
        self._seconds += epoch.seconds
        losses = {"tr": epoch.train_loss, "va": epoch.valid_loss}
        cells = {f"{n}_{self._loss}": f"{x:.5f}" for n, x in losses.items() if x is not None}
        cells["tr_time"] = f"{self._seconds:.1f}"
        if not self._has_header:
            self._has_header = True
            print("iter" + "".join(f" {title:>12}" for title in cells))
        print(f"{epoch.number:4}" + "".join(f" {cell:>12}" for cell in cells.values()), flush=True)


def print_stop(model: FFM) -> None:
    if model.best_epoch != len(model.history):
        print(f"Auto-stop. Use model at {model.best_epoch}th iteration.")


def print_measures(measures: dict[str, float], file: TextIO) -> None:
    for name, value in measures.items():
        print(_MEASURES[name].format(value), file=file)
