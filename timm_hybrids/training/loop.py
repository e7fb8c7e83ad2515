"""The one training loop. It never sees a test image."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..contracts import Preprocessing
from ..data.preprocess import batch_size
from ..errors import HybridsError, option
from ..features.training_data import Log, silent
from ..inference.run import Device, logits, pick_device
from ..models.seeding import seeded, written_out_attention
from ..output.interrupts import finishing
from ..output.progress import progress
from ..tasks.classes.outcomes import ClassOutcomes
from ..tasks.trained import Epoch, History
from .batches import Batches, Labelled
from .optimizers import make_optimizers
from .recipe import Recipe

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _batch_norms(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, _BATCH_NORMS)]


@contextmanager
def _settling_norms(model: nn.Module) -> Iterator[None]:
    """New BatchNorms forget their initial statistics at once, which would spoil a short run."""

    def set_momentum(norm: Any, _: Any, usual: float) -> None:
        if norm.training and norm.momentum != usual:
            norm.momentum = max(usual, 2 / (2 + int(norm.num_batches_tracked)))

    with ExitStack() as hooks:
        for norm in _batch_norms(model):
            if norm.momentum and norm.num_batches_tracked == 0 and not norm.running_mean.any():
                hook = partial(set_momentum, usual=norm.momentum)
                hooks.enter_context(norm.register_forward_pre_hook(hook))
                hooks.callback(setattr, norm, "momentum", norm.momentum)
                norm.momentum = 1.0
        yield


@contextmanager
def contiguous_norms(model: nn.Module) -> Iterator[None]:
    """On MPS, BatchNorm's backward pass is wrong on channels-last input (pytorch#175189).

    Models choose that layout in `forward`, so leaving the weights contiguous is not enough.
    """
    with ExitStack() as hooks:
        for norm in _batch_norms(model):
            hook = norm.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
            hooks.enter_context(hook)
        yield


class _PlainAttention(TorchFunctionMode):
    """The fused backward pass is slow in bfloat16 on a CPU, and not repeatable on a GPU.

    torch's own switch, `sdpa_kernel`, would hold for every thread.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            func = written_out_attention
        return func(*args, **kwargs or {})


def _loss(scores: Tensor, classes: Tensor, smoothing: float, prior: Tensor | None) -> Tensor:
    if prior is None:
        return F.cross_entropy(scores, classes, label_smoothing=smoothing)
    # Logit adjustment (Menon et al., 2021). Smoothing follows the prior, or it would outweigh a
    # rare class's labels.
    chances = (scores.float() + prior.log()).log_softmax(1)
    return (1 - smoothing) * F.nll_loss(chances, classes) - smoothing * (chances @ prior).mean()


class _Steps:
    """Takes optimisation steps. With `prior`, each class's share, classes are balanced."""

    def __init__(
        self, model: nn.Module, recipe: Recipe, total: int, seed: int, prior: Tensor | None
    ) -> None:
        self.model = model
        self.recipe = recipe
        self.device = next(model.parameters()).device
        self.prior = None if prior is None else prior.to(self.device)
        self.optimizers = make_optimizers(model, recipe)
        self.schedules = [
            CosineLRScheduler(
                optimizer,
                t_initial=max(2, total),  # timm logs a warning about a schedule of one step.
                warmup_t=math.ceil(total / 20),
                warmup_lr_init=recipe.lr / 100,
                t_in_epochs=False,
            )
            for optimizer in self.optimizers
        ]
        self.randomness = seeded(seed)
        self.in_bfloat16 = recipe.precision == "bf16"
        is_fused_safe = self.device.type == "cpu" and not self.in_bfloat16
        self.attention = nullcontext() if is_fused_safe else _PlainAttention()
        self.taken = 0

    def take(self, inputs: Tensor, classes: Tensor) -> Tensor:
        """Returns the loss."""
        precision = torch.autocast(self.device.type, torch.bfloat16, self.in_bfloat16)
        with precision, self.randomness, self.attention:
            scores = self.model(inputs.to(self.device))
        smoothing = self.recipe.label_smoothing
        loss = _loss(scores.float(), classes.to(self.device), smoothing, self.prior)
        self.model.zero_grad()
        loss.backward()
        self.taken += 1
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            schedule.step_update(self.taken)
        return loss.detach()


class _BestEpoch:
    """Scores each epoch on the validation images, and keeps the weights of the best."""

    def __init__(self, validation: Labelled, preprocessing: Preprocessing, balanced: bool) -> None:
        self.validation = validation
        self.preprocessing = preprocessing
        self.balanced = balanced
        self.key = (-1.0, 0.0)
        self.number = 0
        self.state: dict[str, Tensor] = {}

    def score(self, model: nn.Module, epoch: Epoch) -> None:
        """Fills in the epoch's validation figures."""
        images, classes, weights = self.validation
        step = 8 * batch_size(images.shape[1:])
        outcomes = ClassOutcomes.join(
            ClassOutcomes.of(logits(model, batch, self.preprocessing), truth)
            for batch, truth in zip(images.split(step), classes.split(step), strict=True)
        )
        epoch["val_loss"] = float(outcomes.losses.mean())
        epoch["val_accuracy"] = outcomes.accuracy(balanced=False)
        epoch["val_balanced_accuracy"] = outcomes.accuracy(balanced=True)
        key = outcomes.ranking_key(self.balanced, weights)
        if key > self.key:
            self.state = {name: value.clone() for name, value in model.state_dict().items()}
            self.key = key
            self.number = epoch["epoch"]


def _describe(epoch: Epoch, count: int) -> str:
    line = f"epoch {epoch['epoch']}/{count}: loss {epoch['train_loss']:.3f}"
    if epoch["val_accuracy"] is None:
        return line
    return (
        f"{line}, validation accuracy {epoch['val_accuracy']:.2%}, "
        f"balanced {epoch['val_balanced_accuracy']:.2%}"
    )


def train(
    model: nn.Module,
    training: Labelled,
    validation: Labelled | None,
    preprocessing: Preprocessing,
    recipe: Recipe,
    seed: int,
    *,
    balanced: bool = False,
    warp: float = 0.0,
    fixed_statistics: bool = False,
    device: Device = "auto",
    log: Log = silent,
) -> History:
    """Trains in place, and leaves the model on the CPU in eval mode.

    The epoch that is best on `validation` is kept, or without it the last. After one epoch, Ctrl-C
    ends training early. Every class needs training images. `fixed_statistics` keeps BatchNorm's
    running statistics, which a few images would only spoil.
    """
    place = pick_device(device)
    layout = torch.contiguous_format if place.type == "mps" else torch.channels_last
    model.to(place, memory_format=layout)  # type: ignore[call-overload]
    batches = Batches(
        labelled=training,
        preprocessing=preprocessing,
        recipe=recipe,
        generator=torch.Generator().manual_seed(int(seed)),
        warp=warp,
    )
    totals = training.classes.bincount(training.weights).float()
    total_steps = len(batches) * recipe.epochs
    steps = _Steps(model, recipe, total_steps, seed, totals / totals.sum() if balanced else None)
    best = _BestEpoch(validation, preprocessing, balanced) if validation else None
    history = History()

    def run_epoch(number: int, advance: Callable[[int], object]) -> None:
        start = time.perf_counter()
        model.train()
        for norm in _batch_norms(model) if fixed_statistics else ():
            norm.eval()
        loss = torch.zeros((), device=place)
        for inputs, classes in batches:
            loss += steps.take(inputs, classes) / len(batches)
            advance(1)
        if not loss.isfinite():
            remedy = f"lower {option('lr', recipe.lr)}"
            raise HybridsError(f"Training diverged in epoch {number}; {remedy}.")
        epoch = Epoch(
            epoch=number,
            train_loss=loss.item(),
            val_loss=None,
            val_accuracy=None,
            val_balanced_accuracy=None,
            seconds=0.0,
        )
        history.epochs.append(epoch)
        if best:
            best.score(model, epoch)
        epoch["seconds"] = time.perf_counter() - start
        log(_describe(epoch, recipe.epochs))

    try:
        with (
            torch.enable_grad(),
            _settling_norms(model),
            contiguous_norms(model) if place.type == "mps" else nullcontext(),
            progress("training", total_steps) as advance,
        ):
            for number in range(1, recipe.epochs + 1):
                run_epoch(number, advance)
    except KeyboardInterrupt:
        if not history.epochs:
            raise
        history.interrupted = True
    with finishing() as pressed:
        history.best_epoch = len(history.epochs)
        if best and best.state:
            model.load_state_dict(best.state)
            history.best_epoch = best.number
        model.zero_grad()
        model.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    history.interrupted |= pressed.is_set()
    return history
