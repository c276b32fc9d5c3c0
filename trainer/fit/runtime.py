"""What a Trainer keeps between its public calls: the parts that it was given, its models and its loaders."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core import distributed
from trainer.core.console import announcing_wait
from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.files import is_url
from trainer.core.seeding import derive_seed, seeded
from trainer.data.checks import check_loaders
from trainer.data.loader import Loader, Loaders
from trainer.data.sources.contiguous import Contiguous
from trainer.data.sources.drawn import Drawn
from trainer.evaluation.evaluator import remember_modes
from trainer.fit.attributes import Attributes
from trainer.fit.models import Models, build_models
from trainer.fit.pitfalls import Pitfalls
from trainer.launch.accelerator import create_accelerator, launcher_compiling, launcher_sharding
from trainer.models.buffers import share_state
from trainer.models.given import GivenParts
from trainer.models.precision import Precision
from trainer.parallel.kinds import choose_parallel
from trainer.run import resuming
from trainer.run.folder import RunFolder
from trainer.run.frozen import StoredModels
from trainer.run.initial_weights import refuse_partial_weights
from trainer.run.remote.downloads import newest_info_at
from trainer.run.saved import Saved, find_saved
from trainer.run.weights import WeightsReport, load_matching_weights
from trainer.settings.base import changed_from_default, check_config, left_at_default, seconds, values_to_rebuild
from trainer.settings.config import TrainerSettings, cache_root
from trainer.settings.reads import UnreadSettings
from trainer.step.carries import Carries, Carry

if TYPE_CHECKING:
    from trainer.fit.session import Session
    from trainer.fit.snapshot import Snapshot
    from trainer.fit.visits import Visits
    from trainer.trainer import Trainer

RUNTIME = "_Trainer__runtime"
_SET_UP_TIMEOUT_SECONDS = 24 * 3600  # A rank may be indexing, downloading or staging the data.


def runtime_of(task: "Trainer") -> "Runtime":
    return vars(task)[RUNTIME]


def overrides(task: object, base: type, *methods: str) -> bool:
    """Whether the task has another version than `base` of any of the methods.

    It serves documented defaults, and to skip work that could not change a result. Nothing looks inside a task's code.
    """
    return any(name in vars(task) or getattr(type(task), name) is not getattr(base, name) for name in methods)


def _referent(reference: "weakref.ref[Trainer]") -> "Trainer":
    task = reference()
    assert task is not None
    return task


@dataclass
class Data:
    training: Loaders
    whole_evaluation: Loaders
    evaluation: Loaders
    """With --quick or --overfit, these are shortened."""


class Runtime:
    def __init__(self, task: "Trainer", base: type, asked: TrainerSettings, given: GivenParts) -> None:
        self._task = weakref.ref(task)  # A Trainer that nothing refers to frees its models at once.
        self.base = base
        self.given = given
        check_config(asked, task.Config)
        # The Config is copied, because its unset values get filled in.
        kind = self.config_class = type(asked) if isinstance(asked, task.Config) else task.Config
        values = asked.as_dict() | launcher_sharding()
        config = task.config = kind(**values | launcher_compiling(values))
        self.given_settings = config.as_dict()
        self.has_batch_size = "batch_size" not in left_at_default(asked) or config.batch_size != asked.batch_size
        if given.optimizer is not None and "sched" in left_at_default(asked):
            config.sched = "constant"  # as in the script that it comes from
        if config.quick:
            config.tracker = []
        self.accelerator = create_accelerator(config.device, config.least_used_gpu, config.precision)
        self.precision = Precision(config.precision, self.accelerator)
        config.precision, config.lr = self.precision.name, config.peak_lr  # type: ignore[assignment]
        self._as_constructed = config.as_dict()
        self.parallel = choose_parallel(self.accelerator, config)
        self._shared_settings = resuming.shared_settings(config) | self.parallel.arithmetic()
        # A fork inherits the rate that was filled in for its parent.
        chosen = changed_from_default(kind, self.given_settings) - ({"lr"} if config.fork else set())
        self.unread = UnreadSettings(config, chosen)
        self.set_by_user = chosen & asked.set_by_user()
        self._asked = asked
        self._as_asked = values_to_rebuild(asked)  # A script may go on to change its Config for another Trainer.
        self.attributes = Attributes(partial(_referent, self._task))
        self.is_under_examination = False
        """Whether a command runs a task in order to judge or time it. A fault then does not stop the run."""

        self.fit_number = 0
        """Its last `fit`'s place among those of the process, from 1."""
        self.carries = Carries()
        self.origin: Snapshot | None = None
        """The task as its first `fit` found it."""
        self.visits: Visits | None = None
        self.built_models: dict[str, nn.Module] | None = None
        """A tool's copy of a task gets those that the task had built before its `fit`."""

        self.session: Session | None = None
        self._last_run: RunFolder | None = None
        self.optimizers: dict[str, Optimizer] = {}
        self.predictions: dict[str, Any] = {}
        self.eval_set = ""
        self.default_loss_was_called = self.has_built_optimizer = False
        self._is_set_up = False
        distributed.set_timeout(self.accelerator, _SET_UP_TIMEOUT_SECONDS)

    @property
    def task(self) -> "Trainer":
        return _referent(self._task)

    @property
    def was_loaded(self) -> bool:
        return self.task.trained_on is not None

    @property
    def has_models(self) -> bool:
        return "models" in vars(self)

    @property
    def run(self) -> RunFolder:
        """That of the `fit` that is running, or else of the last one."""
        run = self.session.run if self.session else self._last_run
        if run is None:
            raise UsageError("The Trainer has no checkpoint yet. Call fit first, or use load(RUN).")
        return run

    @cached_property
    def pitfalls(self) -> Pitfalls:
        return Pitfalls(self.accelerator, self.task.log.warning, stops=not self.is_under_examination)

    def settings_to_rebuild(self, now: Mapping[str, Any]) -> dict[str, Any]:
        """Those that were given, with what has been changed in the Config since the task was made."""
        changes = {name: now[name] for name, value in self._as_constructed.items() if now[name] != value}
        return self._as_asked | changes

    @property
    def place(self) -> str | None:
        """That of the last `fit`, or else the one that the next would use."""
        return self._last_run.place if self._last_run else self.task.config.output

    @property
    def unit(self) -> str | None:
        """The class declares it. An attribute of the same name that a task has set is its own."""
        declared = getattr(type(self.task), "unit", None)
        unit = self.task.unit if hasattr(declared, "__get__") else declared
        return unit if isinstance(unit, str) and unit != "samples" else None

    def use_precision(self, name: str) -> None:
        self.accelerator.use_precision(name)
        self.precision.follow(name, self.accelerator)
        vars(self.task.config)["precision"] = name

    def keep_stored_precision(self) -> None:
        """--precision auto may mean another on this machine than on the one where the run began."""
        config = self.task.config

        def find() -> str | None:
            with suppress(UsageError):  # Any damage is reported when the run is opened.
                return newest_info_at(config.output or "", "--output").get("settings", {}).get("precision")
            return None

        if self.precision.was_chosen_automatically and config.output and not config.quick:
            stored = distributed.on_main(self.accelerator, find)
            if stored and stored not in ("fp64", config.precision):  # auto is never fp64.
                self.use_precision(stored)

    def session_for(self, call: str) -> "Session":
        if self.session is None:
            raise UsageError(f"{call} is for a task's hooks, while fit is running.")
        return self.session

    # ---- Calling the task ----

    def overrides(self, *methods: str) -> bool:
        return overrides(self.task, self.base, *methods)

    def is_users(self, method: str) -> bool:
        """Whether the task's version of a method comes from outside this package."""
        return not str(getattr(getattr(self.task, method), "__module__", None)).startswith("trainer.")

    def hook(self, name: str, also: str | None = None) -> Callable[..., Any]:
        """A method that may use the weights. `also` is one that it calls, which may do so too."""
        method = getattr(self.task, name)
        return self.parallel.as_hook(method) if self.overrides(name, also or name) else method

    @contextmanager
    def seeded(self, *key: int | str) -> Iterator[None]:
        """For building something, which may happen before `fit`."""
        with seeded(derive_seed(self.task.config.seed, *key), self.accelerator.device), self.parallel.building():
            yield

    @contextmanager
    def trial_state(self) -> Iterator[None]:
        """Lend a trial a copy of `self.state`. It runs at every start, so what it left would change a resumed run."""
        task = self.task
        original = task.state
        task.state = copy.deepcopy(map_tensors(Tensor.detach, original))
        try:
            with self.carries.lent():
                yield
        finally:
            task.state = original

    def connect(self, loader: Loader) -> None:
        """Let a function that draws data use the models, and let it and contiguous data use `self.carry`."""
        self.carries.is_declared |= isinstance(loader.source, Contiguous | Drawn)
        if isinstance(loader.source, Drawn):
            draws = loader.source.draws
            draws.device, draws.in_step = self.accelerator.device, self.parallel.inference
            draws.in_training = partial(Runtime._drawing, weakref.proxy(self))
            draws.in_evaluation = partial(Runtime._drawing_for_evaluation, weakref.proxy(self))

    @contextmanager
    def _drawing(self, number: int) -> Iterator[None]:
        """For a function that draws that micro-batch. It finds the models as the step will, and leaves them so."""
        models = self.models
        models.evaluation_point.train()
        with models.buffers.preserved(), self.carries.of_training(number):
            yield
        self.carries.keep()

    @contextmanager
    def _drawing_for_evaluation(self) -> Iterator[Carry]:
        """As in training, the function may give tensors that need gradients, and may leave things for the loss."""
        put_back = remember_modes(self.models.by_name.values())
        carry: Carry = {}
        with torch.set_grad_enabled(not self.parallel.splits_weights), self.carries.using(carry):
            yield carry
        put_back()

    # ---- Building ----

    @cached_property
    def models(self) -> Models:
        """Building them waits for no other rank."""
        with self.accelerator.as_current():
            return Models(self, build_models(self))

    @cached_property
    def data(self) -> Data:
        _ = self.models  # A model may decide how its inputs are prepared.
        with self.accelerator.as_current(), self.seeded("loaders"):
            training, evaluation = check_loaders(self.task.build_loaders())
        return Data(training, evaluation, evaluation)

    def set_up(self) -> None:
        """Build the models and loaders, and make sure that all ranks have the same."""
        if self._is_set_up:
            return
        self.meet_ranks()
        self.task.find_data()
        self.share_models()
        self.examine_sources(self.data.training, is_evaluated=False)
        self.examine_sources(self.data.evaluation, is_evaluated=True)
        with announcing_wait(f"Rank {self.accelerator.process_index} is waiting for the others to prepare their data."):
            distributed.barrier(self.accelerator)
        distributed.set_timeout(self.accelerator, seconds(self.task.config.hang_timeout))
        self._is_set_up = True

    def meet_ranks(self) -> None:
        distributed.set_timeout(self.accelerator, _SET_UP_TIMEOUT_SECONDS)
        rank = self.accelerator.process_index
        with announcing_wait(f"Rank {rank} is waiting for the others, which must all call fit or evaluate."):
            distributed.check_same_on_all_ranks(self.accelerator, self._shared_settings)

    def share_models(self) -> None:
        """Build the models, and give every rank the weights of rank 0."""
        were_built_early = self.has_models and not self.was_loaded
        if not self.models.are_shared:
            self.pitfalls.check_early_copies(self.models.by_name, were_built_early)
            self.models.share(self)

    def examine_sources(self, loaders: Loaders, is_evaluated: bool) -> None:
        for name, loader in loaders.items():
            with self.seeded("loaders"):
                loader.source.examine(name, partial(distributed.gather_objects, self.accelerator), is_evaluated)

    def loader_to_score(self, name: str, data: Any) -> Loader:
        self.share_models()
        with self.seeded("loaders"):
            loader = data if isinstance(data, Loader) else self.task.loader_to_score(data)
        self.examine_sources({name: loader}, is_evaluated=True)
        loader.source.check(name, is_evaluated=True)
        return loader

    def test_set(self) -> Loader | None:
        return None if self.given.test_data is None else self.loader_to_score("test", self.given.test_data)

    def build_ema(self) -> None:
        config, models = self.task.config, self.models
        frozen = self.stored_models.frozen_in_first
        models.ema = self.parallel.ema(models.first, config.model_ema_decay, frozen) if config.model_ema else None

    @contextmanager
    def working_in(self, run: RunFolder) -> Iterator[None]:
        """For one `fit`. A task writes its own files to `config.output`, also if the run is mirrored to a URL."""
        config = self.task.config
        self._is_set_up = False
        if self.has_models:  # One rank may have changed its weights since the last call.
            self.models.forget_training()
        if "data" in vars(self):
            self.data.evaluation = self.data.whole_evaluation
        config.refuse_writes(False)
        config.output = str(run.path)
        try:
            with self.unread.also_watching(self._asked):
                yield
        finally:
            vars(config)["output"] = run.place
            if self.session:
                self._last_run, self.session = run, None
            for loaders in vars(self.data).values() if "data" in vars(self) else ():
                for loader in loaders.values():
                    loader.close()

    @contextmanager
    def allowing_long_wait(self, is_slow: bool = True) -> Iterator[None]:
        """While a rank downloads or exports, the others may wait for longer than --hang-timeout."""
        if is_slow:
            distributed.set_timeout(self.accelerator, _SET_UP_TIMEOUT_SECONDS)
        yield
        if is_slow and self._is_set_up:
            distributed.barrier(self.accelerator)
            distributed.set_timeout(self.accelerator, seconds(self.task.config.hang_timeout))

    # ---- Weights from files ----

    @cached_property
    def stored_models(self) -> StoredModels:
        """It notes the frozen weights as they are built, which is with the initial checkpoint's, if there is one."""
        config = self.task.config
        if config.initial_checkpoint and not config.save_frozen:
            _ = self._initial_weights
        from_rank_0 = (lambda find: find()) if self.was_loaded else partial(distributed.on_main, self.accelerator)
        return StoredModels(self.models.by_name, config.save_frozen, from_rank_0)

    def start_from_initial_weights(self) -> None:
        config = self.task.config
        if config.initial_checkpoint:
            report = self._initial_weights
            if not config.partial_weights:
                refuse_partial_weights(self.models.first, report)

    @cached_property
    def _initial_weights(self) -> WeightsReport:
        """Reading it loads them, once. `load` waits for no other rank."""
        task, config, model = self.task, self.task.config, self.models.first
        choice = config.initial_weights, config.initial_prefix
        load = partial(load_matching_weights, model, config.initial_checkpoint or "", *choice, cache_root(config))
        if self.was_loaded:
            return load()
        with self.allowing_long_wait(is_url(config.initial_checkpoint)):
            report = self.parallel.read_weights(load)
        loaded = model.state_dict().keys() - {*report.missing, *report.misshapen}
        self.models.placement.refuse_unset_tensors(next(iter(self.models.by_name)), loaded)
        share_state(self.accelerator, model)
        task.log.info(*str(report).splitlines())
        if not report.misshapen:
            task.after_loading(dict(report.data))
        return report

    def load(self, saved: Saved) -> None:
        task = self.task
        task.loaded_from, task.trained_on, task.progress = saved, saved.info["data"], saved.progress
        if saved.is_export:
            _ = self.models
            task.models = task.export_models()
        if self.parallel.splits_weights:
            self.share_models()
        self.restore_weights(saved)
        for model in task.models.values():
            model.eval()
        task.after_loading(saved.info["data"])

    def restore_weights(self, saved: Saved) -> None:
        self.stored_models.check_bases(saved.info)
        saved.restore(self.stored_models.views(self.models.by_name), self.task.state, self.accelerator.device)
        self.attributes.take_from_state()

    def remember_weights(self) -> Callable[[], None]:
        """The result puts the models back as a checkpoint would hold them now."""
        views = self.stored_models.views(self.models.by_name)
        aside = self.parallel.set_aside
        copies = {name: copy.deepcopy(map_tensors(aside, view.state_dict())) for name, view in views.items()}

        def put_back() -> None:
            for name, view in views.items():
                view.load_state_dict(copies[name])

        return put_back

    @contextmanager
    def lent_weights(self) -> Iterator[Mapping[str, Any]]:
        """The models, as checkpoints see them, `self.state` and the task's attributes are put back afterwards."""
        with ExitStack() as stack:
            stack.callback(self.remember_weights())
            stack.callback(self.attributes.remember_changed())
            stack.enter_context(self.trial_state())
            yield self.stored_models.views(self.models.by_name)

    @contextmanager
    def best_weights(self) -> Iterator[Saved]:
        task, run = self.task, self.run
        run.checkpoints.wait()
        saved = distributed.on_main(self.accelerator, partial(find_saved, run.path))
        with self.lent_weights() as views:
            run.checkpoints.load(saved.checkpoint, saved.objects(views, task.state))
            self.attributes.take_from_state()
            task.loaded_from = saved
            try:
                yield saved
            finally:
                task.loaded_from = None
