"""Every task, and which of them some data calls for."""

from ..contracts import CLASSES, ONE_CLASS
from ..data.dataset import Dataset
from ..data.splits import has_one_class
from ..errors import HybridsError
from .base import Task
from .classes.task import Classes
from .good_only.task import GoodOnly
from .numbers import Numbers
from .tags import Tags

TASKS: dict[str, Task] = {task.name: task for task in (Classes(), GoodOnly(), Numbers(), Tags())}


def task_named(name: str) -> Task:
    """`name` is that in a contract."""
    if name not in TASKS:
        raise HybridsError(f"This model's task, {name!r}, is not known here; upgrade timm_hybrids.")
    return TASKS[name]


def task_to_learn(data: Dataset, method: str, names_a_model: bool) -> Task:
    """As `fit`'s `method` says, or else by the labels."""
    if method == ONE_CLASS:
        return TASKS[ONE_CLASS]
    if method == "auto" and not names_a_model and data.task == CLASSES and has_one_class(data):
        return TASKS[ONE_CLASS]
    return TASKS[data.task]
