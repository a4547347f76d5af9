"""The rules of products, distances and linear systems.

A letter names each axis, as in `einsum`. The samples have one, and are summed if the result lacks it. They may not
have a capital, which marks an axis that is neither kept apart nor summed. Axes before the named ones are a batch.
"""

from collections.abc import Sequence
from string import ascii_lowercase

from slicewise.proof.call import COMPARES, Answer, Call, Mixes, Reduced, rule
from slicewise.proof.roles import Split

_PRODUCTS = {
    "mm": "ij,jk->ik",
    "addmm": "ik,ij,jk->ik",
    "_addmm_activation": "ik,ij,jk->ik",
    "bmm": "ij,jk->ik",
    "baddbmm": "ik,ij,jk->ik",
    "mv": "ij,j->i",
    "addmv": "i,ij,j->i",
    "dot": "i,i->",
    "addr": "ij,i,j->ij",
    "_cdist_forward": "iJ,kJ->ik",
    "_euclidean_dist": "iJ,kJ->ik",
    "cholesky_solve": "Jk,JJ->Jk",
}
_BATCH = "".join(map(chr, range(32)))  # a name for each axis of a batch, unlike any letter


@rule(" ".join(_PRODUCTS))
def _product(call: Call) -> Answer:
    inputs, result = _PRODUCTS[call.operation.name.removesuffix("_")].split("->")
    return _by_letters(call, inputs.split(","), result)


@rule("linalg_solve_triangular _linalg_solve_ex")
def _solve(call: Call) -> Answer:
    """torch tells vectors from matrices on the right-hand side by their shape."""
    matrix, sides = call["self"] if call["A"] is None else call["A"], call["B"]
    are_vectors = call["A"] is not None and (sides.ndim == 1 or sides.shape == matrix.shape[:-1])
    letters = "J" if are_vectors else "Jk" if call["left"] else "kJ"
    return [_by_letters(call, ["JJ", letters], letters)]


@rule("_trilinear")
def _trilinear(call: Call) -> Answer:
    """Each list names the axes that one of the inputs, or the result, lacks."""
    letters = ascii_lowercase[: call[0].ndim + len(call["expand1"])]
    *inputs, result = (
        "".join(letter for dim, letter in enumerate(letters) if dim not in {one % len(letters) for one in call[name]})
        for name in ("expand1", "expand2", "expand3", "sumdim")
    )
    return _by_letters(call, inputs, result)


def _by_letters(call: Call, inputs: Sequence[str], result: str) -> Split | Reduced:
    lettered = [(tensor, _for(tensor.ndim, own)) for tensor, own in zip(call.tensors, inputs, strict=True)]
    letter, *others = {own[role.dim] for tensor, own in lettered if (role := call.split(tensor))}
    if others or letter.isupper():
        raise Mixes(COMPARES)
    role = call.agreed((tensor, own.index(letter)) for tensor, own in lettered if letter in own)
    if letter in (result := _for(call.out.ndim, result)):
        return role.at(result.index(letter))
    if len(lettered) > 2:
        raise Mixes("adds a bias to a sum over the samples")
    return Reduced("sum")


def _for(rank: int, letters: str) -> str:
    """The letters of a tensor that may have a batch, or may be broadcast."""
    return (_BATCH + letters)[len(_BATCH + letters) - rank :]
