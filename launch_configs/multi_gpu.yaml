# DDP on the GPUs of one machine. For another number, put --num_processes N before train.py.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
main_process_port: 0  # any free port
