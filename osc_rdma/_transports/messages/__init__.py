"""The messages of `fifo` and `tcp`: their format, the origin's end, and the agent that serves them."""
