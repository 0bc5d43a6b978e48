"""The keeper's daemon. It only holds file descriptors and never loads CUDA, so no kernel's fault can end it.

It is two processes. The daemon proper answers clients. Its *standby* is a fork of it, which holds a copy of
every descriptor and repeats every change to the state. If either is killed, the other forks a new standby.
The standby also has the clients' sockets, so a client notices nothing.

It runs as the top-level package `keeperd` and uses only the standard library, which is why its imports are
relative. docs/keeper-protocol.md describes what it answers.
"""
