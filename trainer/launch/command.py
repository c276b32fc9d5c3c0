"""How a command ends, on any number of ranks."""

import sys
import traceback
from collections.abc import Callable

import torch.distributed as dist

from trainer.errors import TrainerError
from trainer.launch.cluster import adopt_slurm_ranks
from trainer.launch.rendezvous import ending_with_the_others, print_once


def run_command(command: Callable[[], object]) -> None:
    """Run the body of a command. A failure is told once, however many ranks it takes down."""
    try:
        adopt_slurm_ranks()
        with ending_with_the_others():
            command()
    except KeyboardInterrupt:
        sys.exit(130)
    except TrainerError as error:
        print_once(f"error: {error}\n")
        sys.exit(error.exit_status)
    except Exception:
        print_once(traceback.format_exc())
        sys.exit(1)
    if dist.is_initialized():  # Only after success: it waits for ranks that a failure would have left behind.
        dist.destroy_process_group()
