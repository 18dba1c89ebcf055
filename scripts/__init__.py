"""Development scripts. Run one from the repository root: `python -m scripts.benchmarks.NAME`.

This file makes `scripts` a regular package. A namespace package would be shadowed by any installed
package of the same name, regardless of the order of `sys.path`.
"""
