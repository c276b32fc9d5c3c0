# Two real ranks on the CPU, for trying distributed training on any machine.
# Without MPI, Accelerate's MULTI_CPU starts one process; MULTI_GPU with the GPUs hidden starts two.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: "-1,-1"
num_processes: 2
main_process_port: 0  # any free port
