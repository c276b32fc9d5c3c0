"""`trainer export`: write a run's weights for use without this package, and upload them if asked."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from trainer.cli.arguments import add_loading_flags
from trainer.core.distributed import on_main
from trainer.core.errors import UsageError
from trainer.core.files import is_url, local_path
from trainer.settings.flags import Parser
from trainer.tasks.vision.classifier import ImageClassifier


def main(arguments: Sequence[str]) -> None:
    about = "Write a run's weights, class names and preprocessing, for use without this package."
    parser = Parser("trainer export", "RUN DIR [flags]", about)
    parser.add_argument("source", metavar="RUN", help="a run (its best checkpoint) or a checkpoint")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--push-to-hub", metavar="NAME", help="upload DIR to this repository, which is private if new")
    task = add_loading_flags(parser, arguments, {"model", "model_kwargs", "device"})
    has_formats = issubclass(task, ImageClassifier) and "format" not in task.Config.__dataclass_fields__
    if has_formats:
        parser.add_argument(
            "--format", choices=["safetensors", "onnx"], help="the default is safetensors, which timm loads"
        )
    settings = parser.parse(arguments)
    source, folder, repository, _ = (settings.pop(name) for name in ("source", "folder", "push_to_hub", "task"))
    options = {"format": kind} if has_formats and (kind := settings.pop("format")) else {}
    if not is_url(source) and not Path(source).expanduser().exists():
        raise UsageError(f"There is no run at {source}.")
    if repository is not None:
        local_path(folder, "With --push-to-hub, DIR")
        try:
            validate_repo_id(repository)
        except ValueError as error:
            raise UsageError(f"--push-to-hub must be NAME or OWNER/NAME. {error}") from error
    loaded = task.load(source, **settings)
    loaded.export(folder, **options)
    if repository:
        address = on_main(loaded.accelerator, partial(_upload, local_path(folder, "DIR"), repository))
        loaded.log.info(f"Uploaded it to {address}.")


def _upload(folder: Path, repository: str) -> str:
    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(repo_id=address.repo_id, folder_path=folder, commit_message="Upload an exported model")
    except Exception as error:  # The hub's clients raise many kinds of exception.
        raise UsageError(
            f"The export is in {folder}, but could not be uploaded to {repository}: {error}\nLog in with `hf auth "
            f"login` if you have not, and upload it with `hf upload {repository} {folder} --private`."
        ) from error
    return str(address)
