"""--shard: finding the blocks of a model, filling one that was built on the meta device, and running it under FSDP2."""
