"""Named device memory that outlives its process, at the same address in every process.

A client creates shareable memory with the driver's virtual memory API, and sends its file descriptor to a
daemon (`keeperd`), which keeps the descriptor open. Other clients get the descriptor and map it.
"""
