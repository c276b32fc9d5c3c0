"""For --profile-steps: rank 0 profiles those steps of a real run, with the saves and evaluations among them."""

from typing import TYPE_CHECKING

from trainer.core.run_files import run_files
from trainer.launch import watchdog
from trainer.reporting.profiling import Profile
from trainer.settings.base import step_range

if TYPE_CHECKING:
    from trainer.fit.session import Session


class ProfiledSteps:
    def __init__(self, session: "Session", steps: str) -> None:
        self._session = session
        self._steps = step_range(steps)
        self._profile: Profile | None = None
        self._first = 0

    def before_step(self) -> None:
        task = self._session.task
        if task.progress.step + 1 not in self._steps:
            self._finish()
        elif not self._first and task.accelerator.is_main_process:
            self._first, self._profile = task.progress.step + 1, Profile(task.device)

    def close(self, has_finished: bool) -> None:
        self._finish()
        if has_finished and not self._first and self._session.plan.start.step < self._steps[-1]:
            self._session.task.log.warning(f"--profile-steps has no effect: the run ends before step {self._steps[0]}.")

    def abandon(self) -> None:
        """A process can have only one profiler at a time."""
        if self._profile:
            self._profile.stop()

    @watchdog.paused()
    def _finish(self) -> None:
        profile, self._profile = self._profile, None
        if profile:
            profile.stop()
            run, last = self._session.run, self._session.progress.step
            profile.write_trace(run_files(run.path), name := f"profile-{self._first}-{last}.json")
            table = profile.as_table(last - self._first + 1).splitlines()
            self._session.task.log.info(f"Steps {self._first} to {last}, whose trace is {run.place}/{name}:", *table)
