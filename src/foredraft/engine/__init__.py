"""The engine: requests, the scheduler, the decoding loop, and the session that shares them between threads."""
