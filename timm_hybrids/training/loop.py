"""The one training loop. It never sees a test image."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypedDict

import torch
import torch.nn.functional as F
from timm.optim import create_optimizer_v2, param_groups_weight_decay
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..contracts import Preprocessing
from ..errors import HybridsError, option
from ..inference.run import Device, pick_device
from ..models.macs import count_parameters
from ..models.seeding import seeded, written_out_attention
from ..output.progress import progress
from .batches import Batches, Labelled
from .interrupts import finishing
from .muon import Muon
from .outputs import run_model

Log = Callable[[str], object]


@dataclass(frozen=True)
class Recipe:
    """An optimiser with warm-up and a cosine schedule. What is 0 or None is settled by `for_job`."""

    epochs: int = 0
    batch_size: int = 0
    lr: float = 0.0
    shift: int | None = None
    flip: bool = False
    precision: str = "fp32"
    optimizer: str = "adamw"
    weight_decay: float = 0.05
    label_smoothing: float = 0.1

    def for_job(self, images: int, side: int, model: nn.Module) -> Self:
        return replace(
            self,
            epochs=self.epochs or max(5, min(30, 300_000 // images)),
            batch_size=min(images, self.batch_size or (32 if side > 64 or images < 500 else 64)),
            lr=self.lr or (3e-3 if count_parameters(model) < 1_000_000 else 3e-4),
            shift=side // 12 if self.shift is None else self.shift,
        )


class Epoch(TypedDict):
    """The validation figures are None where no image was held out."""

    epoch: int
    train_loss: float
    val_loss: float | None
    val_accuracy: float | None
    val_balanced_accuracy: float | None
    seconds: float


@dataclass
class History:
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0
    interrupted: bool = False


def _optimizers(model: Any, recipe: Recipe) -> list[torch.optim.Optimizer]:
    if recipe.optimizer == "adamw":
        return [
            create_optimizer_v2(
                model, "adamw", lr=recipe.lr, weight_decay=recipe.weight_decay, fused=True
            )
        ]
    exempt = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
    matrices: list[Any] = []
    groups = param_groups_weight_decay(model, recipe.weight_decay, no_weight_decay_list=exempt)
    for group in groups:
        weights, group["params"] = group["params"], []
        for weight in weights:
            if weight.ndim > 1 and min(weight.shape[:2]) > 1:
                # A kernel's step shrinks with its area, as in timm's Muon, so that the same rate suits both.
                matrices.append(
                    {
                        **group,
                        "params": [weight],
                        "lr": recipe.lr / math.prod(weight.shape[2:]) ** 0.5,
                    }
                )
            else:
                group["params"].append(weight)
    others = torch.optim.AdamW(groups, recipe.lr, betas=(0.9, 0.95), fused=True)
    return [Muon(matrices, recipe.lr), others] if matrices else [others]


def _norms(model: nn.Module) -> list[Any]:
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    return [module for module in model.modules() if isinstance(module, kinds)]


@contextmanager
def _settling_norms(model: nn.Module) -> Iterator[None]:
    """New BatchNorms forget their initial statistics at once, or after a short run those would spoil the answers."""

    def set_momentum(norm: Any, _: Any, usual: float) -> None:
        if norm.training and norm.momentum != usual:
            norm.momentum = max(usual, 2 / (2 + int(norm.num_batches_tracked)))

    with ExitStack() as hooks:
        for norm in _norms(model):
            if norm.momentum and norm.num_batches_tracked == 0 and not norm.running_mean.any():
                hooks.enter_context(
                    norm.register_forward_pre_hook(partial(set_momentum, usual=norm.momentum))
                )
                hooks.callback(setattr, norm, "momentum", norm.momentum)
                norm.momentum = 1.0
        yield


@contextmanager
def contiguous_norms(model: nn.Module) -> Iterator[None]:
    """For MPS, where BatchNorm's backward pass crashes or is silently wrong on channels-last input (pytorch#175189).

    Models choose that layout in `forward`, so leaving the weights contiguous is not enough.
    """
    with ExitStack() as hooks:
        for norm in _norms(model):
            hooks.enter_context(
                norm.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
            )
        yield


class _PlainAttention(TorchFunctionMode):
    """The fused backward pass is several times slower in bfloat16 on a CPU, and not repeatable on a GPU.

    torch's own switch, `sdpa_kernel`, would hold for every thread.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (written_out_attention if func is F.scaled_dot_product_attention else func)(
            *args, **kwargs or {}
        )


def _loss(scores: Tensor, targets: Tensor, smoothing: float, prior: Tensor | None) -> Tensor:
    if prior is None:
        return F.cross_entropy(scores, targets, label_smoothing=smoothing)
    # Logit adjustment (Menon et al., 2021). Smoothing follows the prior, or it would outweigh a rare class's labels.
    chances = (scores.float() + prior.log()).log_softmax(1)
    return (1 - smoothing) * F.nll_loss(chances, targets) - smoothing * (chances @ prior).mean()


def _describe(epoch: Epoch, count: int) -> str:
    line = f"epoch {epoch['epoch']}/{count}: loss {epoch['train_loss']:.3f}"
    if epoch["val_accuracy"] is None:
        return line
    return f"{line}, validation accuracy {epoch['val_accuracy']:.2%}, balanced {epoch['val_balanced_accuracy']:.2%}"


def train(
    model: nn.Module,
    training: Labelled,
    validation: Labelled | None,
    preprocessing: Preprocessing,
    recipe: Recipe,
    seed: int,
    *,
    balanced: bool = False,
    weights: Tensor | None = None,
    validation_weights: Tensor | None = None,
    warp: float = 0.0,
    fixed_statistics: bool = False,
    device: Device = "auto",
    log: Log | None = None,
) -> History:
    """Trains in place, and leaves the model on the CPU in eval mode. After one epoch, Ctrl-C ends it early.

    The epoch that is best on `validation` is kept, or without it the last. Every class needs training images.
    `fixed_statistics` keeps BatchNorm's running statistics, which a few images would only spoil.
    """
    order, totals = torch.Generator().manual_seed(int(seed)), training[1].bincount(weights).float()
    batches = Batches(
        *training,
        preprocessing,
        recipe.batch_size,
        order,
        recipe.shift or 0,
        recipe.flip,
        warp,
        weights,
    )
    place, low_precision = pick_device(device), recipe.precision == "bf16"
    layout = torch.contiguous_format if place.type == "mps" else torch.channels_last
    model.to(place, memory_format=layout)  # type: ignore[call-overload]
    prior = (totals / totals.sum()).to(place) if balanced else None
    optimizers, total = _optimizers(model, recipe), len(batches) * recipe.epochs
    warmup: dict[str, Any] = {"warmup_t": math.ceil(total / 20), "warmup_lr_init": recipe.lr / 100}
    # timm logs a warning about a schedule of one step.
    schedules = [
        CosineLRScheduler(one, max(2, total), **warmup, t_in_epochs=False) for one in optimizers
    ]
    randomness, attention = (
        seeded(seed),
        _PlainAttention() if low_precision or place.type != "cpu" else nullcontext(),
    )

    def step(inputs: Tensor, targets: Tensor, number: int) -> Tensor:
        with torch.autocast(place.type, torch.bfloat16, low_precision), randomness, attention:
            scores = model(inputs.to(place))
        loss = _loss(scores.float(), targets.to(place), recipe.label_smoothing, prior)
        model.zero_grad()
        loss.backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step_update(number + 1)
        return loss.detach()

    history, best_score, best_state = History(), (-1.0, 0.0), None
    try:
        with (
            torch.enable_grad(),
            _settling_norms(model),
            contiguous_norms(model) if place.type == "mps" else nullcontext(),
            progress("training", total) as advance,
        ):
            for epoch in range(1, recipe.epochs + 1):
                start, loss = time.perf_counter(), torch.zeros((), device=place)
                model.train()
                for norm in _norms(model) if fixed_statistics else ():
                    norm.eval()
                for number, (inputs, targets) in enumerate(batches, (epoch - 1) * len(batches)):
                    loss += step(inputs, targets, number) / len(batches)
                    advance(1)
                if not loss.isfinite():
                    raise HybridsError(
                        f"Training diverged in epoch {epoch}; lower {option('lr', recipe.lr)}."
                    )
                row = Epoch(
                    epoch=epoch,
                    train_loss=loss.item(),
                    val_loss=None,
                    val_accuracy=None,
                    val_balanced_accuracy=None,
                    seconds=0.0,
                )
                history.epochs.append(row)
                if validation:
                    outputs = run_model(model, *validation, preprocessing)
                    row["val_loss"], row["val_accuracy"] = (
                        float(outputs.losses.mean()),
                        outputs.accuracy(False),
                    )
                    row["val_balanced_accuracy"] = outputs.accuracy(True)
                    if (score := outputs.merit(balanced, validation_weights)) > best_score:
                        state = {key: value.clone() for key, value in model.state_dict().items()}
                        best_score, best_state, history.best_epoch = score, state, epoch
                row["seconds"] = time.perf_counter() - start
                if log:
                    log(_describe(row, recipe.epochs))
    except KeyboardInterrupt:
        if not history.epochs:
            raise
        history.interrupted = True
    with finishing() as pressed:
        if best_state:
            model.load_state_dict(best_state)
        else:
            history.best_epoch = len(history.epochs)
        model.zero_grad()
        model.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    history.interrupted |= pressed.is_set()
    return history
