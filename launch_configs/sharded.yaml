# The weights, the gradients and the optimizer's state split over the GPUs of one machine, as with --shard.
# For another number, put --num_processes N before train.py.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_cpu_ram_efficient_loading: false  # Each rank reads its own weights. To save memory, see --init-on-meta.
num_processes: 2
main_process_port: 0  # any free port
