"""Writes the generated files."""

from tools.bindings import generate

for path, source in generate().items():
    path.write_text(source, newline="\n")
    print(f"wrote {path}")
