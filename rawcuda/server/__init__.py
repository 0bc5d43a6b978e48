"""`rawcuda serve`: a context for programs in any language. docs/serve.md describes the protocol."""
