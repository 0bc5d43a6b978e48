"""`rawcuda serve`, which lets a program in any language use a GPU. docs/serve.md describes the protocol."""
