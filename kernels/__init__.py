"""The ops that a model step is made of, one folder each.

A folder holds the op's function (`__init__.py`), a plain XLA `reference.py`, Pallas kernels (`tpu.py`, `gpu.py`) and
a tuned XLA form (`xla.py`), which also serves accelerators that the Pallas kernels do not cover. Where that
form leaves much of a CPU unused, there is a C++ kernel too (`native.cc`, called by `native.py`).

Axis names, here and in the packages above:

    T  tokens in a step     H  hidden size         E  experts in a layer    K  experts per token
    F  expert width         S  slots               B  blocks of rows        M  rows in a block
    R  sequences (requests) Q  query heads         G  key/value heads       D  head size
    L  layers               N  KV pages            P  tokens in a page      V  vocabulary
"""

__all__: list[str] = []
