"""How the ranks work together: replicated, in the fixed tree of --bitwise, or sharded."""
