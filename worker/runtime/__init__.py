"""The threads, sockets and buffers that connect a worker's protocol to its training loop."""
