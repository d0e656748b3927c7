"""`jit`: tracing a step to one graph, rewriting and compiling it, and replaying it on a GPU."""
