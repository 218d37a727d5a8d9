"""Compiles the Triton kernels without a device, and prints the shared memory of each.

Its arguments are their file, the cells' type, and a JSON list of `reading_options`.
"""

import json
import runpy
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

KERNELS = "store_tokens", "read_page", "join_pages"


def compile_kernel(kernel, cell_type, options, capability):
    """As a launch would, which finds every tensor aligned to 16 bytes."""
    types = dict.fromkeys(("keys", "values", "queries", "outputs"), f"*{cell_type}") | {"scale": "fp32"}
    types |= dict.fromkeys(("positions", "frequencies", "partials", "log_sums"), "*fp32")
    signature = {name: "constexpr" if name in options else types.get(name, "*i64") for name in kernel.arg_names}
    constants = {name: value for name, value in options.items() if name in signature}
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] == "*"}
    return triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32))


if __name__ == "__main__":
    module = runpy.run_path(sys.argv[1])
    for options in json.loads(sys.argv[3]):
        for capability in (80, 90):
            for name in KERNELS:
                print(compile_kernel(module[name], sys.argv[2], options, capability).metadata.shared)
