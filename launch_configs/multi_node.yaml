# DDP on several machines. Start it on each, with these before train.py:
#   --num_machines M --num_processes RANKS_IN_ALL --machine_rank THIS_ONE --main_process_ip MACHINE_0
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
