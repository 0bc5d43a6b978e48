"""The objects that own driver resources. Each file here holds a class that users see.

The subpackages hold the machinery. The other layers of rawcuda reach it through `extension.py`.
"""
