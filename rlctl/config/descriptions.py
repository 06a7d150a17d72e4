"""Reads the description of each recipe key: the docstring under its field.

pydantic's `use_attribute_docstrings` would read them all at import, which takes a third of a second in each
process of a run.
"""

import ast
import copy
import functools
import inspect
import itertools
import textwrap

from pydantic.fields import FieldInfo

from rlctl.fields import Table


def described_fields(table: type[Table]) -> dict[str, FieldInfo]:
    """Return copies of a table's fields, with their descriptions."""
    fields = {key: copy.copy(field) for key, field in table.model_fields.items()}
    for key, field in fields.items():
        owner = next(base for base in table.__mro__ if key in inspect.get_annotations(base))
        field.description = _docstrings(owner).get(key)
    return fields


@functools.cache
def _docstrings(owner: type) -> dict[str, str]:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    docstrings = {}
    for statements in itertools.pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[key] = inspect.cleandoc(text)
    return docstrings
