# One GPU. CUDA_VISIBLE_DEVICES chooses which; --precision chooses the precision.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
