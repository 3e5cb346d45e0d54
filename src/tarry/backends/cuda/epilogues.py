"""Moving a product's epilogue into the row kernel that reads it, such as a softmax or a norm.

cuBLASLt cannot run it, and a kernel of its own would take the result through memory once more.
"""

from __future__ import annotations

from collections.abc import Sequence

from tarry.backends.cuda.contractions import products_of
from tarry.backends.cuda.inlining import Uses, inlined
from tarry.backends.cuda.products import bare_product
from tarry.schedule.kernel import Apply, Fold, Indexed, Kernel, Load, Store
from tarry.schedule.launch import Array, Launch

# Each stage of the reader may compute it again.
MOST_OPERATIONS = 8


def move_epilogues(launches: Sequence[Launch], kept: frozenset[Array]) -> list[Launch]:
    uses, moved = Uses(launches, kept), list(launches)
    for position, launch in enumerate(launches):
        readers = uses.readers[launch.writes[0]]
        if len(launch.writes) != 1 or len(readers) != 1 or len(uses.writers[launch.writes[0]]) != 1:
            continue
        (reader,) = readers
        if not _is_row_kernel(moved[reader]) or not uses.may_move({position}, reader):
            continue
        if (parts := _parted(launch)) is None:
            continue
        if (whole := inlined(moved[reader], parts[1:], with_tables=False)) is not None:
            moved[position], moved[reader] = parts[0], whole
    return moved


def _is_row_kernel(launch: Launch) -> bool:
    folds = launch.kernel.find(Fold)
    is_plain = launch.base is None and not launch.kernel.ordered
    return (
        is_plain and not all(map(products_of, folds)) and not any(f.is_convolution for f in folds)
    )


def _parted(launch: Launch) -> tuple[Launch, Launch] | None:
    """The product alone, and its epilogue."""
    kernel, product = launch.kernel, bare_product(launch.kernel)
    (store,) = kernel.stores
    if product is None or product is store.value or product.variables != set(kernel.loops):
        return None
    bare = Load(product.dtype, (), store.index, (), len(launch.arrays))
    epilogue = kernel.with_terms(lambda old, term: bare if old is product else term)
    operations = [term for term in epilogue.find(Apply) if term.variables]
    is_cheap = sum(term.primitive.cost for term in operations) <= MOST_OPERATIONS
    if not is_cheap or any(term.lookups for term in epilogue.find(Indexed)):
        return None
    both = launch._replace(arrays=(*launch.arrays, Array(launch.writes[0].count, bare.dtype)))
    alone = Kernel(kernel.loops, (Store(bare.slot, bare.index, product),))
    return both._replace(kernel=alone), both._replace(kernel=epilogue, nodes=())
